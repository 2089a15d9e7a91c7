"""Tensor operators: a reference, a chunked torch path, a native CPU path and Triton kernels for each."""
