"""Our kernels inside transformers' own recurrent models."""
