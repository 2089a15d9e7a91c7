"""What can be checked for a GPU without one."""

import subprocess
import sys

import pytest
import torch
from helpers import ROOT
from kernel_cases import attention_inputs, scan_inputs

from read_twice.kernels import cards, dispatch
from read_twice.kernels.prefix_attention import op as attention
from read_twice.kernels.ssd_scan import op as ssd

triton = pytest.importorskip("triton")


@pytest.mark.slow
def test_nothing_mixes_devices():
    subprocess.run([sys.executable, ROOT / "tests" / "common" / "pretend_gpu.py"], check=True)


@pytest.mark.parametrize(
    ("capability", "release", "forward", "backward"),
    [
        ((7, 5), "3.9.0", "sm_75", "sm_75"),
        ((8, 0), "3.6.0", None, None),
        ((9, 0), "3.3.1", None, None),
        ((9, 0), "3.4.0", None, "miscompiles"),
        ((9, 0), "3.7.0+git12ab", None, "miscompiles"),
        ((9, 0), "3.7.1", None, None),
    ],
)
def test_cards_and_releases_that_are_known_to_fail_are_refused(capability, release, forward, backward, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(triton, "__version__", release)
    monkeypatch.setattr(dispatch, "known_fault", cards.known_fault.__wrapped__)
    monkeypatch.setattr(ssd.SSD_SCAN, "example", lambda *_: 1 / 0)  # so it was to be tried
    gpu = torch.device("cuda", 0)
    obstacle = dispatch._obstacle("triton", gpu, 64)
    assert obstacle is None if forward is None else forward in obstacle
    use = dispatch.KernelUse("triton", gpu, torch.float32, 64, (), is_backward=True)
    if backward is None:
        with pytest.raises(ZeroDivisionError):
            ssd.SSD_SCAN._check(use)
    else:
        assert backward in ssd.SSD_SCAN._check(use)


def binary_of(kernel, args, kwargs):
    """What Triton keys a compilation on."""
    values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    key = [kernel.fn.__qualname__, kernel.fn.__module__]
    for name, value in values.items():
        if torch.is_tensor(value):
            key.append((value.dtype, value.data_ptr() % 16 == 0))
        elif name.endswith("stride"):
            key.append((value == 1, value % 16 == 0))
        elif name != "length":
            key.append(value)
    return tuple(key)


def as_slice(tensor):
    """The same values inside a wider projection, at an odd address and stride."""
    flat = tensor.flatten(2)
    return torch.nn.functional.pad(flat, (1, 2))[..., 1:-2].unflatten(2, tensor.shape[2:])


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="it records the interpreter's launches")
def test_every_binary_that_a_call_runs_was_checked_first(monkeypatch):
    launches = {True: set(), False: set()}  # by whether a check made them
    checking = [False]
    check = dispatch.Operator._check

    def checked(operator, use):
        checking[0] = True
        assert check(operator, use) is None
        checking[0] = False

    def record(kernel, *args, grid, warmup, **kwargs):
        launches[checking[0]].add(binary_of(kernel, args, kwargs))

    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", record)
    monkeypatch.setattr(dispatch.Operator, "_check", checked)
    monkeypatch.setattr(dispatch, "_close", lambda *_: True)  # these kernels write nothing
    monkeypatch.setenv(dispatch.VARIABLE, "triton")
    for operator in (attention.PREFIX_ATTENTION, ssd.SSD_SCAN):
        monkeypatch.setattr(operator, "_faults", {})

    for length, spans, has_decay in ((9, None, False), (1, None, True), (9, [[0, 0, 4], [1, 0, 9]], True)):
        q, k, v, sums, norms, decay, spans = attention_inputs(length, 2, 2, 8, 8, spans, decay=has_decay)
        q, k, v = (as_slice(each.requires_grad_()) for each in (q, k, v))
        attention.attend(q, k.bfloat16(), v, (sums, norms), spans, decay)[0].sum().backward()
        attention.absorb(k, v, (sums, norms), spans, decay)[0].sum().backward()
        x, *rest, _ = scan_inputs(length, 2, 2, 1, 8, 8, None)
        ssd.scan(as_slice(x.requires_grad_()), *rest, spans)[0].sum().backward()
    assert len(launches[False]) > 20
    assert launches[False] <= launches[True]
