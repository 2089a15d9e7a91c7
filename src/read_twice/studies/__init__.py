"""Evaluations, on one runner."""
