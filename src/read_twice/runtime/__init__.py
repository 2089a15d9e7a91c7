"""What both models share: block, backbone, heads, cache, `generate`, quantisation and native steps."""
