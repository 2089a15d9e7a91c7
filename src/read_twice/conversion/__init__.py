"""Checkpoints in other formats, in and out."""
