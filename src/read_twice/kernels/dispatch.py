"""Picks a back end for an operator, checks it on first use, falls back if it fails, and connects it to autograd."""

import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from read_twice.kernels.cards import known_fault
from read_twice.kernels.extension import builds
from read_twice.kernels.failures import are_ordinary_tensors, describe_failure, is_out_of_memory, is_refused_argument
from read_twice.kernels.mirror import survey

VARIABLE = "READ_TWICE_BACKEND"
BACKENDS = ("reference", "torch", "cpu", "triton")
TRITON_MAX_WIDTH = 256  # wider is not tried; narrower may still not fit a card's shared memory, and then falls back
CHECKED_LENGTHS = (1, 300)  # a decode step, and more than one chunk of every kernel
CHECKED_BACKWARD_LENGTH = 70

Kernel = Callable[..., tuple[Tensor, ...]]
Form = tuple[torch.dtype | None, ...]
# From (inputs, *gradients of the outputs) to those of the inputs, or to None for a case that it leaves to torch.
Backward = Callable[..., tuple[Tensor | None, ...] | None]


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
        return known_fault(device, is_backward=False)
    return None


class KernelUse(NamedTuple):
    """What a fast kernel is checked for, and what its failure is remembered for: all but the batch and the length.

    Triton builds another binary for each `form`: the type of each argument, or None for one that is absent.
    """

    backend: str
    device: torch.device
    dtype: torch.dtype
    width: int
    sizes: tuple[int, ...]
    is_backward: bool = False
    form: Form = ()

    @property
    def kernel(self) -> str:
        return f"the {self.backend} {'backward kernel' if self.is_backward else 'kernel'}"


SMALL_STEPS = KernelUse("cpu", torch.device("cpu"), torch.float32, 0, ())


@dataclass(eq=False)
class Operator:
    """One operator in all its forms. Every kernel has the same signature and returns a tuple of tensors.

    Attributes:
        name: what messages call it.
        kernels: by back end. "reference" and "torch" are needed; where another is lacking, "torch" runs.
        example: from (device, dtype, length, *sizes), arguments on which a fast kernel must first agree with the torch
            path. Given no sizes, it picks typical ones.
        backwards: the fast kernels' own gradients.
        follows_autocast: whether autocast may narrow the torch path's products. Running sums must not be.
        sizes: from a call's arguments, the head counts and widths that `example` needs to imitate it.
        optional: from (device, length, *sizes), the arguments that `example` leaves out, by place. None has a gradient.
        steps: for several small steps in one, their plain functions.
    """

    name: str
    kernels: dict[str, Kernel]
    example: Callable[..., tuple[Tensor | None, ...]] | None = None
    backwards: dict[str, Backward] = field(default_factory=dict)
    follows_autocast: bool = False
    sizes: Callable[..., tuple[int, ...]] | None = None
    optional: Callable[..., dict[int, Tensor]] | None = None
    steps: tuple[Callable[..., Any], ...] = ()
    _faults: dict[KernelUse, str | None] = field(default_factory=dict)
    _warnings: dict[str, str] = field(default_factory=dict)

    def choose(
        self,
        device: torch.device,
        width: int = 64,
        dtype: torch.dtype = torch.float32,
        sizes: tuple[int, ...] | None = None,
        form: Form = (),
    ) -> tuple[str, str, bool]:
        """The back end for this device and head width, the reason, and whether it is a fallback.

        Without `sizes` the answer is for any shape: a kernel must pass on typical sizes, and have failed on none.
        """
        forced = os.environ.get(VARIABLE)
        if forced and forced not in BACKENDS:
            raise ValueError(f"{VARIABLE}={forced} is not a back end; choose from {', '.join(BACKENDS)}.")
        backend = forced or {"cpu": "cpu", "cuda": "triton"}.get(device.type)
        edit = None if forced in ("reference", "torch") else self.edited()
        if edit is not None:
            self._refuse_if_forced(edit[1])
            return *edit, True
        if backend is None or backend not in self.kernels:
            return "torch", f"it has no {forced} kernel" if forced else f"there is no kernel for {device.type}", False
        obstacle = _obstacle(backend, device, width)
        if backend not in ("reference", "torch"):
            obstacle = obstacle or self._fault(_use(backend, device, dtype, width, sizes or (), form))
            if sizes is None:
                obstacle = obstacle or self._fault_at_any_shape(backend, device)
        if obstacle:
            self._refuse_if_forced(obstacle)
            return "torch", obstacle, True
        return backend, f"forced by {VARIABLE}" if forced else f"the fastest on {device.type}", False

    def edited(self) -> tuple[str, str] | None:
        """The back end whose Python is no longer what the faster ones were written for, and which part has changed."""
        for backend, function in self.plain_functions:
            if (part := survey(function).edit) is not None:
                return backend, f"{part} has changed"
        return None

    @property
    def plain_functions(self) -> list[tuple[str, Callable[..., Any]]]:
        """The Python that its fast kernels mirror, each with the back end that runs it."""
        own = [(backend, self.kernels[backend]) for backend in ("reference", "torch") if backend in self.kernels]
        return own + [("torch", step) for step in self.steps]

    def passes_on_cpu(self) -> bool:
        """For small steps that call their native kernels themselves: whether those pass the check on first use."""
        edit = self.edited()
        if fault := edit[1] if edit else self._fault(SMALL_STEPS):
            self._refuse_if_forced(fault)
            self._warn(fault)
        return not fault

    def run_on_cpu(self, fast: Callable[[], Any], plain: Callable[[], Any], args: Sequence[Tensor | None]) -> Any:
        """For those steps: if `fast` fails, `plain` runs, and they no longer pass."""
        return self._run_or_fall_back(SMALL_STEPS, args, fast, plain)

    def __call__(self, values: Tensor, width: int, *args: Tensor | None) -> tuple[Tensor, ...]:
        sizes = () if self.sizes is None else self.sizes(*args)
        form = tuple(None if arg is None else arg.dtype for arg in args)
        backend, reason, is_fallback = self.choose(values.device, width, values.dtype, sizes, form)
        if is_fallback:
            self._warn(reason, path=backend)
        if backend == "reference":
            return in_full_precision(self.kernels[backend], values.device, *args)
        if backend == "torch":
            return self._torch_path(values.device, args)
        use = _use(backend, values.device, values.dtype, width, sizes, form)
        forward = functools.partial(self._forward, use)
        backward = functools.partial(self._backward, use)
        return differentiable(forward, self.kernels["torch"], backward, *args)

    def _torch_path(self, device: torch.device, args: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        kernel = self.kernels["torch"]
        return kernel(*args) if self.follows_autocast else in_full_precision(kernel, device, *args)

    def _forward(self, use: KernelUse, *args: Tensor | None) -> tuple[Tensor, ...]:
        return self._run_or_fall_back(
            use, args, lambda: self.kernels[use.backend](*args), lambda: self._torch_path(use.device, args)
        )

    def _backward(self, forward: KernelUse, args: Sequence[Any], *grads: Tensor) -> tuple[Tensor | None, ...] | None:
        """The gradients, or None to leave them to the torch path."""
        if forward.backend not in self.backwards or self._faults.get(forward):
            return None
        use = forward._replace(is_backward=True)
        if fault := self._fault(use):
            self._refuse_if_forced(fault)
            self._warn(fault, is_backward=True)
            return None
        return self._run_or_fall_back(
            use,
            args,
            lambda: self.backwards[use.backend](args, *grads),
            lambda: recomputed_gradients(
                self.kernels["torch"], args, [arg is not None and arg.requires_grad for arg in args], grads
            ),
        )

    def _run_or_fall_back(
        self, use: KernelUse, args: Sequence[Tensor | None], fast: Callable[[], Any], plain: Callable[[], Any]
    ) -> Any:
        try:
            return fast()
        except Exception as error:  # Triton's failures share no base class
            if is_out_of_memory(error) or is_refused_argument(error, use.backend):
                raise
            fault = f"{use.kernel} failed with {describe_failure(error)}"
            self._refuse_if_forced(fault, error)
        result = plain()  # if this fails too, the arguments are at fault, and nothing is remembered
        if are_ordinary_tensors(args):
            self._faults[use] = fault
        self._warn(fault, use.is_backward)
        return result

    def _fault(self, use: KernelUse) -> str | None:
        if use not in self._faults:
            self._faults[use] = self._check(use)
        return self._faults[use]

    def _fault_at_any_shape(self, backend: str, device: torch.device) -> str | None:
        for use, fault in list(self._faults.items()):
            if fault and use.backend == backend and use.device == device and not use.is_backward:
                return fault
        return None

    def _check(self, use: KernelUse) -> str | None:
        """Runs a fast kernel beside the torch path on the operator's example, and says what went wrong, if anything."""
        assert self.example is not None, f"{self.name} has a fast kernel, and so needs an example"
        if use.backend == "triton" and (fault := known_fault(use.device, use.is_backward)):
            return fault
        plain = self.kernels["torch"]
        run = (self.backwards if use.is_backward else self.kernels)[use.backend]
        for length in (CHECKED_BACKWARD_LENGTH,) if use.is_backward else CHECKED_LENGTHS:
            args: tuple[Any, ...] = self.example(use.device, use.dtype, length, *use.sizes)
            optional = self.optional(use.device, length, *use.sizes) if use.form and self.optional else {}
            if use.form:
                given = (optional.get(place, arg) for place, arg in enumerate(args))
                args = tuple(dtype and arg.to(dtype) for arg, dtype in zip(given, use.form, strict=True))
            with torch.no_grad():
                expected: Sequence[Any] = in_full_precision(plain, use.device, *args)
            if use.is_backward:
                seeds = [output / 16 for output in expected]  # so that sums over many heads fit float16
                needed = [
                    arg is not None and arg.is_floating_point() and i not in optional for i, arg in enumerate(args)
                ]
                expected = recomputed_gradients(plain, args, needed, seeds)
                args = args, *seeds
            try:
                with torch.no_grad():
                    agrees = _close(run(*args) or (), expected)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                fault = f"{use.kernel} failed with {describe_failure(error)}"
                self._refuse_if_forced(fault, error)
                return fault
            if not agrees:
                return f"{use.kernel} disagrees with the torch path"
        return None

    def _refuse_if_forced(self, reason: str, cause: Exception | None = None) -> None:
        if forced := os.environ.get(VARIABLE):
            raise BackendError(f"{VARIABLE}={forced} cannot run {self.name}: {reason}. Or unset {VARIABLE}.") from cause

    def _warn(self, reason: str, is_backward: bool = False, path: str = "torch") -> None:
        """Once for each kind of reason. The details after its colon differ between shapes, and name temporary files."""
        subject = f"The backward pass of {self.name}" if is_backward else self.name
        message = f"{subject} runs on the slower {path} path: {reason}."
        warn_once(self._warnings.setdefault(reason.partition(":")[0], message))


def _use(
    backend: str, device: torch.device, dtype: torch.dtype, width: int, sizes: tuple[int, ...], form: Form
) -> KernelUse:
    return KernelUse(backend, device, dtype, width, sizes, form=form if backend == "triton" else ())


def _close(found: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Loose enough for bfloat16 and TF32; a miscompiled kernel is off by far more."""
    pairs = [(a.float(), b.float()) for a, b in zip(found, expected, strict=True) if b is not None]
    return all((a - b).norm() <= 5e-2 * b.norm() for a, b in pairs)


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


def differentiable(
    fast: Kernel, plain: Kernel, backward: Callable[..., Any], *args: Tensor | None
) -> tuple[Tensor, ...]:
    """Runs `fast`, keeping only its inputs. Where `backward` gives None, `plain` runs again to give the gradients."""
    return _Fast.apply(fast, plain, backward, *args) if needs_gradient(*args) else fast(*args)


def recomputed_gradients(
    plain: Kernel, args: Sequence[Any], needed: Sequence[bool], grads: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    args = [arg.detach().requires_grad_() if need else arg for arg, need in zip(args, needed, strict=True)]
    wanted = [arg for arg, need in zip(args, needed, strict=True) if need]
    with torch.enable_grad():
        outputs = in_full_precision(plain, wanted[0].device, *args)
    used, seeds = zip(*((out, grad) for out, grad in zip(outputs, grads, strict=True) if out.grad_fn), strict=True)
    found = iter(torch.autograd.grad(used, wanted, seeds, allow_unused=True))
    return tuple(next(found) if need else None for need in needed)


class _Fast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fast: Kernel, plain: Kernel, backward: Any, *args: Tensor | None) -> tuple[Tensor, ...]:
        ctx.plain = plain
        ctx.fused = backward
        ctx.save_for_backward(*args)
        return fast(*args)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        args = ctx.saved_tensors
        found = ctx.fused(args, *grads)
        return None, None, None, *(found or recomputed_gradients(ctx.plain, args, ctx.needs_input_grad[3:], grads))


def example_tensors(device: torch.device, *specs: tuple[tuple[int, ...], torch.dtype, bool]) -> list[Tensor]:
    """Seeded tensors from (shape, dtype, whether they are small and positive instead of normal)."""
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape, _, _ in specs]
    return [
        (x.abs() / 16 if small else x).to(device, dtype) for x, (_, dtype, small) in zip(tensors, specs, strict=True)
    ]
