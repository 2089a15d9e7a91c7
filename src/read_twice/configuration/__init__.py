"""Model configurations and their validation."""
