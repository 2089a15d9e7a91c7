"""Trains the linear branches of a converted Transformer."""
