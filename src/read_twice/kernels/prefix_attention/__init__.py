"""Prefix linear attention with second-order Taylor features."""
