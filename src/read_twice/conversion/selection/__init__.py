"""Turns a Transformer into a converted model, with no data and no training."""
