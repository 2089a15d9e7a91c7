"""Finds the compiled CPU kernels and prepares tensors for them."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

HUGE_PAGES_FROM = 4 * 2**20  # bytes
MOVED_AT_ONCE = 16 * 2**20  # bytes


def _import(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"{__package__}._cpu_{name}")
    except ImportError:
        return None


@functools.cache
def builds() -> dict[str, ModuleType]:
    """The builds that this processor can run, widest vectors first."""
    portable = _import("portable")
    if portable is None:
        return {}
    wide = {name: _import(name) for name in portable.instruction_sets().split()}
    return {name: module for name, module in wide.items() if module is not None} | {"portable": portable}


def load() -> ModuleType:
    return next(iter(builds().values()))


def packed(tensor: Tensor) -> Tensor:
    """The tensor as contiguous float32. The caller keeps it alive while native code holds its address."""
    if not tensor.is_cpu:
        raise ValueError(f"The CPU kernels got a tensor on {tensor.device}; put all inputs on one device.")
    return tensor.float().contiguous()


def strided(tensor: Tensor) -> Tensor:
    """Like `packed` for [batch, length, ...], but a slice of a wider projection is not copied."""
    usable = tensor.is_cpu and tensor.dtype == torch.float32 and tensor.stride(-1) == 1
    return tensor if usable else packed(tensor)


def describe(tensor: Tensor | None) -> tuple[int, int, int, int]:
    """The address and the batch, token and head strides: a `Tokens` in csrc/common.h."""
    if tensor is None:
        return 0, 0, 0, 0
    strides = tensor.stride()
    return tensor.data_ptr(), strides[0], strides[1], strides[2]


def described(**tensors: Tensor | None) -> dict[str, tuple[int, int, int, int]]:
    return {name: describe(tensor) for name, tensor in tensors.items()}


def addresses(**tensors: Tensor | None) -> dict[str, int]:
    return {name: address(tensor) for name, tensor in tensors.items()}


def checked_spans(spans: Tensor | None, batch: int, length: int) -> Tensor | None:
    if spans is None:
        return None
    spans = spans.to("cpu", torch.int64).contiguous()
    if not all(0 <= row < batch and 0 <= start <= start + size <= length for row, start, size in spans.tolist()):
        raise ValueError(f"`spans` reaches outside the batch of {batch} rows and {length} tokens.")
    return spans


def new_floats(shape: Sequence[int], zeroed: bool = False) -> Tensor:
    """An output for native code to fill."""
    tensor = torch.empty(shape, dtype=torch.float32, device="cpu")
    if tensor.nbytes >= HUGE_PAGES_FROM:
        load().prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor.zero_() if zeroed else tensor


def release(tensor: Tensor) -> None:
    """Gives back the memory of a tensor whose values nobody will read again, even if it is part of a mapped file."""
    if builds() and tensor.is_cpu and tensor.is_contiguous():
        load().release_pages(tensor.data_ptr(), tensor.nbytes)


def gather_in_huge_pages(tensors: Sequence[Tensor]) -> None:
    """Moves tensors of bytes into one block, in order. A decode step streams them, and small pages would slow that.

    Their old memory is released as it is copied, so nothing else may share it.
    """
    block = torch.empty(sum(tensor.numel() for tensor in tensors), dtype=torch.uint8, device="cpu")
    if builds():
        load().prefer_huge_pages(block.data_ptr(), block.numel())
    start = 0
    for tensor in tensors:  # each gets a storage of its own, so that saving does not take them for tied weights
        moved = block.new_empty(0).set_(block.untyped_storage()[start : start + tensor.numel()])
        for new, old in zip(moved.split(MOVED_AT_ONCE), tensor.data.flatten().split(MOVED_AT_ONCE), strict=True):
            new.copy_(old)
            release(old)
        tensor.data = moved.view_as(tensor)
        start += tensor.numel()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
