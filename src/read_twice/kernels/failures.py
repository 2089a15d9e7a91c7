"""Tells a fast kernel's own failure from an error that says nothing about the kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

# How torch's CPU allocator, CUDA, Triton's loader and cuBLAS word it. Triton's "out of resource: shared memory" is not
# among them: that kernel will never fit the card.
OUT_OF_MEMORY_WORDS = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
LONGEST_CAUSE = 400  # characters


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY_WORDS)


def is_refused_argument(error: Exception, backend: str) -> bool:
    """The native kernels check their arguments more closely than the torch path does, which must not hide it."""
    return backend == "cpu" and isinstance(error, ValueError)


def are_ordinary_tensors(args: Sequence[Tensor | None]) -> bool:
    """False for a subclass, or a wrapper of `torch.func`: a kernel that fails on those may still serve the rest."""
    tensors = [arg for arg in args if arg is not None]
    if any(type(tensor) not in (Tensor, torch.nn.Parameter) for tensor in tensors):
        return False
    try:
        for tensor in tensors:
            tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def describe_failure(error: Exception) -> str:
    """One line. A compiler's report quotes source first and gives its verdict last, so the middle is cut."""
    text = " ".join(str(error).split())
    half = LONGEST_CAUSE // 2
    if len(text) > LONGEST_CAUSE:
        text = f"{text[:half]} ... {text[-half:]}"
    return f"{type(error).__name__}: {text.rstrip('.')}"
