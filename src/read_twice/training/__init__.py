"""Collators, callbacks and data for transformers' Trainer."""
