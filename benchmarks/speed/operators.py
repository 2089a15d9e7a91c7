"""The two sequence operators beside their peers."""

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import Harness, require_agreement
from read_twice.kernels.prefix_attention.op import absorb, attend, empty_state
from read_twice.kernels.ssd_scan.op import scan

PREFIX = 1024


def peer(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        print(f"{module}.{name} is not installed, so it is left out.")
        return None


def on_torch_path(call: Callable[[], Any]) -> Any:
    with mock.patch.dict(os.environ, READ_TWICE_BACKEND="torch"):
        return call()


def with_gradients(call: Callable[[], torch.Tensor], inputs: list[torch.Tensor]) -> Callable[[], Any]:
    def both_passes() -> Any:
        with torch.enable_grad():
            output = call()
            return torch.autograd.grad(output, inputs, output.detach(), allow_unused=True)

    return both_passes


def prefix_attention(bench: Harness, batch: int, length: int, backward: bool = False) -> None:
    """16 heads of 64. SDPA and fla compute other functions, so ours is checked against its torch path."""
    if not bench.wants(work="prefix attention" + " with backward" * backward, batch=batch, length=length):
        return
    dtype = torch.bfloat16 if bench.on_gpu else torch.float32
    new = partial(torch.randn, dtype=dtype, device=bench.device, requires_grad=backward)
    q, k, v = (new(batch, length, 16, width) for width in (16, 16, 64))
    encoder = [new(batch, min(length, PREFIX), 16, width) for width in (16, 64)]
    wide = [new(batch, 16, length, 64) for _ in range(3)]

    def ours() -> torch.Tensor:
        return attend(q, k, v, absorb(*encoder, empty_state(batch, 16, 16, 64, bench.device)))[0]

    def sdpa(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*wide, is_causal=True)

    require_agreement("the torch path", on_torch_path(ours), ours(), 2e-2 if bench.on_gpu else 1e-4)
    contenders = {"ours": ours, "ours, torch path": partial(on_torch_path, ours)}
    contenders["SDPA"] = partial(sdpa, SDPBackend.FLASH_ATTENTION)
    if bench.on_gpu:
        contenders["SDPA, cuDNN"] = partial(sdpa, SDPBackend.CUDNN_ATTENTION)
        if based := peer("fla.ops.based", "fused_chunk_based"):
            causal = attend(q, k, v, empty_state(batch, 16, 16, 64, bench.device))[0]
            require_agreement("fla", based(q, k, v), causal, 2e-2)
            contenders["fla, no prefix"] = partial(based, q, k, v)
    if backward:
        contenders = {name: with_gradients(call, [q, k, v, *encoder, *wide]) for name, call in contenders.items()}
    bench.compare(contenders, rounds=5, budget=4)


def mamba_scan(bench: Harness, batch: int, length: int, backward: bool = False) -> None:
    """One layer of the 130m model: 24 heads of 64, and a state of 128."""
    if not bench.wants(work="scan" + " with backward" * backward, batch=batch, length=length):
        return
    dtype = torch.bfloat16 if bench.on_gpu else torch.float32
    new = partial(torch.randn, dtype=dtype, device=bench.device, requires_grad=backward)
    x, b, c = new(batch, length, 24, 64), new(batch, length, 1, 128), new(batch, length, 1, 128)
    uniform = partial(torch.rand, device=bench.device)
    dt, rate, skip = uniform(batch, length, 24) / 10, 1 + 15 * uniform(24), uniform(24)

    def ours() -> torch.Tensor:
        return scan(x, dt, rate, b, c, skip, dt.new_zeros(batch, 24, 128, 64))[0]

    contenders = {"ours": ours, "ours, torch path": partial(on_torch_path, ours)}
    if bench.on_gpu:
        name, function = "mamba_ssm", peer("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    else:
        name, function = "transformers", peer("transformers.models.mamba2.modeling_mamba2", "mamba2_chunk_scan")
    for size in () if function is None else (128, 256) if bench.on_gpu else (32, 64, 128):
        if bench.on_gpu or length <= 2048 or size == 128:  # its cost between chunks is quadratic in their number
            contenders[f"{name}, chunk {size}"] = partial(function, x, dt, -rate, b, c, size, skip)
    expected = ours()
    for name, call in contenders.items():
        require_agreement(name, call(), expected, 2e-2 if bench.on_gpu else 1e-4)
    if backward:
        contenders = {name: with_gradients(call, [x, b, c]) for name, call in contenders.items()}
    bench.compare(contenders, rounds=5, budget=3)
