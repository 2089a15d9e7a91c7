"""The controlled experiments of both papers."""
