"""Picks a back end for an operator, and gives the forward-only kernels a gradient."""

import functools
import importlib.util
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from read_twice.kernels.extension import builds

VARIABLE = "READ_TWICE_BACKEND"
BACKENDS = ("reference", "torch", "cpu", "triton")
TRITON_MAX_WIDTH = 256

Kernel = Callable[..., tuple[Tensor, ...]]


class BackendError(RuntimeError):
    """The back end that READ_TWICE_BACKEND names cannot run."""


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _obstacle(backend: str, device: torch.device, width: int) -> str | None:
    """Why a back end cannot run, or None if it can."""
    if backend == "cpu":
        if device.type != "cpu":
            return f"the tensors are on {device.type}"
        if not builds():
            return "the native extension is not built; install read-twice where a C++17 compiler is present"
    if backend == "triton":
        if not _has_triton():
            return "triton is not installed; run `pip install triton`"
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            return f"the tensors are on {device.type} and TRITON_INTERPRET=1 is not set"
        if width > TRITON_MAX_WIDTH:
            return f"heads and states wider than {TRITON_MAX_WIDTH} do not fit a Triton tile"
    return None


@dataclass(eq=False)
class Operator:
    """One operator in all its forms. Every kernel has the same signature and returns a tuple of tensors.

    `example(device, length)` gives arguments on which a fast kernel must agree with the torch path before it is used.
    """

    name: str
    kernels: dict[str, Kernel]
    example: Callable[[torch.device, int], tuple[Tensor | None, ...]]
    _faults: dict[tuple[str, torch.device], str | None] = field(default_factory=dict)

    def choose(self, device: torch.device, width: int = 64) -> tuple[str, str, bool]:
        """The back end for this device and head width, the reason, and whether it is a fallback."""
        if forced := os.environ.get(VARIABLE):
            if forced not in BACKENDS:
                raise ValueError(f"{VARIABLE}={forced} is not a back end; choose from {', '.join(BACKENDS)}.")
            if obstacle := _obstacle(forced, device, width) or self._fault(forced, device):
                raise BackendError(f"{VARIABLE}={forced} cannot run {self.name}: {obstacle}. Or unset {VARIABLE}.")
            return forced, f"forced by {VARIABLE}", False
        fastest = {"cpu": "cpu", "cuda": "triton"}.get(device.type)
        if fastest is None:
            return "torch", f"there is no kernel for {device.type}", False
        if obstacle := _obstacle(fastest, device, width) or self._fault(fastest, device):
            return "torch", obstacle, True
        return fastest, f"the fastest on {device.type}", False

    def _fault(self, backend: str, device: torch.device) -> str | None:
        if backend in ("reference", "torch"):
            return None
        if (backend, device) not in self._faults:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                agrees = all(
                    (found - expected).norm() <= 1e-2 * expected.norm()  # loose enough for TF32 in the torch path
                    for args in (self.example(device, 1), self.example(device, 70))
                    for found, expected in zip(self.kernels[backend](*args), self.kernels["torch"](*args), strict=True)
                )
            self._faults[backend, device] = None if agrees else f"the {backend} kernel disagrees with the torch path"
        return self._faults[backend, device]

    def __call__(self, device: torch.device, width: int, *args: Tensor | None) -> tuple[Tensor, ...]:
        backend, reason, is_fallback = self.choose(device, width)
        if is_fallback:
            warn_once(f"{self.name} runs on the slower torch path: {reason}.")
        if backend in ("reference", "torch"):
            return in_full_precision(self.kernels[backend], device, *args)
        if needs_gradient(*args):
            return _Recomputed.apply(self.kernels[backend], self.kernels["torch"], *args)
        return self.kernels[backend](*args)


def in_full_precision(kernel: Kernel, device: torch.device, *args: Tensor | None) -> tuple[Tensor, ...]:
    if not torch.amp.is_autocast_available(device.type):
        return kernel(*args)
    with torch.autocast(device.type, enabled=False):
        return kernel(*args)


def needs_gradient(*args: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(arg is not None and arg.requires_grad for arg in args)


def operator_name(name: str) -> str:
    """A name for `torch.library`. A Hub repository's copy of this code can share a process with the package."""
    return "".join(letter if letter.isalnum() else "_" for letter in str(__package__)) + "::" + name


class _Recomputed(torch.autograd.Function):
    """Runs a fast kernel forward and differentiates the torch path, so that only the inputs are kept for backward."""

    @staticmethod
    def forward(ctx: Any, fast: Kernel, differentiable: Kernel, *args: Tensor | None) -> tuple[Tensor, ...]:
        ctx.differentiable = differentiable
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*args)
        return fast(*args)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        args = [
            arg.detach().requires_grad_() if need else arg for arg, need in zip(ctx.saved_tensors, needed, strict=True)
        ]
        wanted = [arg for arg, need in zip(args, needed, strict=True) if need]
        with torch.enable_grad():
            outputs = in_full_precision(ctx.differentiable, wanted[0].device, *args)
        pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if grad is not None and out.grad_fn]
        if not pairs:
            return (None,) * len(ctx.needs_input_grad)
        used, seeds = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(used, wanted, seeds, allow_unused=True))
        return None, None, *(next(found) if need else None for need in needed)
