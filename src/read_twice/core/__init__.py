"""What both models share: the cache, the backbone loop, loading and generation."""
