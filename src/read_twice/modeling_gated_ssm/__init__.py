"""Mamba-2 with gate control."""
