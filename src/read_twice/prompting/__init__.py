"""JRT prompts for any causal language model."""
