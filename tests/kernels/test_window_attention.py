"""Window attention in blocks against its reference, and the reference against masked attention."""

import pytest
import torch
from helpers import close
from kernel_cases import WINDOW_CASES, window_inputs
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from read_twice.kernels import dispatch
from read_twice.kernels.window_attention import blocked
from read_twice.kernels.window_attention.full import FULL_ATTENTION
from read_twice.kernels.window_attention.native import window_native
from read_twice.kernels.window_attention.op import WINDOW_ATTENTION, SinkInputs, attend_window
from read_twice.kernels.window_attention.reference import window_reference


def through_the_entry_point(q, keys, values, positions, *sinks):
    results = attend_window(q, keys, values, positions, None if sinks[0] is None else SinkInputs(*sinks))
    return [result for result in results if result is not None]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setenv(dispatch.VARIABLE, "torch")
    monkeypatch.setattr(blocked, "_fuses_sinks", lambda _: True)
    monkeypatch.setattr(blocked, "FUSED_SINK_BLOCK", 32)


def check_against_the_reference(case, sinks):
    args = [x if x is None else x.clone() for x in window_inputs(sinks=sinks, **case)]
    leaves = [x.requires_grad_() for x in args if x is not None and x.is_floating_point()]
    found, expected = through_the_entry_point(*args), window_reference(*args)
    seeds = [torch.randn_like(result) for result in expected]
    gradients = [torch.autograd.grad(results, leaves, seeds) for results in (found, expected)]
    for a, b in zip(found, expected, strict=True):
        close(a, b)
    for a, b in zip(*gradients, strict=True):
        if b.any():
            close(a, b)
        else:  # as a lone key's gradient is: terms of about 1 cancel, and leave their rounding
            torch.testing.assert_close(a, b, atol=8 * torch.finfo(torch.float32).eps, rtol=0)


@pytest.mark.parametrize("sinks", [None, 0, 3])
@pytest.mark.parametrize("case", WINDOW_CASES, ids=str)
def test_blocks_match_the_reference_forward_and_backward(case, sinks):
    check_against_the_reference(case, sinks)


@pytest.mark.parametrize(
    ("case", "sinks"), [(WINDOW_CASES[2], 0), *((WINDOW_CASES[i], 3) for i in (1, 2, 3, 4, 6))], ids=str
)
def test_fused_sinks_match_the_reference_forward_and_backward(case, sinks, as_on_a_gpu):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # the CPU's fused kernel, and no falling back to plain products
        check_against_the_reference(case, sinks)


@torch.no_grad()
def test_a_fused_step_compiles_as_one_graph_and_exports(as_on_a_gpu):
    class Attention(torch.nn.Module):
        def forward(self, *args):
            return through_the_entry_point(*args, None)

    traced, later = (tuple(x.clone() for x in window_inputs(1, 4, 3, past=past)[:-1]) for past in ((0, 1), (5, 9)))
    exported = torch.export.export(Attention(), traced).module()
    assert "scaled_dot_product_attention" in exported.code
    for run in (exported, torch.compile(Attention(), fullgraph=True, backend="eager")):
        for found, expected in zip(run(*later), window_reference(*later, None), strict=True):
            close(found, expected)


def test_fused_sinks_read_no_tensors_values():
    """Meta tensors have none, so whatever would wait for a GPU fails on them."""
    args = [x.to("meta") for x in window_inputs(70, 5, 3, period=23)]
    output, share = blocked.window_blocked(*args)
    assert output.shape == args[0].shape
    assert share.shape == args[0].shape[:3]


WIDE = [
    {"length": 1, "memory": 150, "past": (70, 400), "width": 64},
    {"length": 2, "memory": 90, "past": (16, 89), "width": 128, "groups": 1},
    {"length": 3, "memory": 80, "past": (5, 99), "width": 20},
]


@pytest.mark.parametrize("sinks", [None, 3])
def test_the_native_kernel_matches_the_reference(sinks, build):
    for case in WINDOW_CASES + WIDE:
        q, *rest = window_inputs(sinks=sinks, **case)
        plain = window_reference if case["length"] < 10 else blocked.window_blocked
        for queries in (q, 60 * q):  # large scores would overflow without the running maximum
            for found, expected in zip(window_native(queries, *rest), plain(queries, *rest), strict=True):
                close(found, expected)


@pytest.mark.parametrize("sinks", [None, 2])
def test_the_reference_is_masked_attention(sinks):
    q, k, v = torch.randn(3, 1, 20, 4, 6)
    t, s = torch.arange(20)[:, None], torch.arange(20)
    visible = (s <= t) & ((t - s <= 5) | (s < (sinks or 0)))
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), visible).transpose(1, 2)
    keys, values = (F.pad(x, (0, 0, 0, 0, 5, 0), value=9.0) for x in (k, v))
    given = (q, k[:, :sinks], v[:, :sinks], None) if sinks else (None,) * 4
    close(window_reference(q, keys, values, s[None], *given)[0], expected)


def test_an_operator_without_a_back_end_runs_in_torch_and_is_silent(monkeypatch, recwarn):
    monkeypatch.setenv(dispatch.VARIABLE, "triton")
    assert WINDOW_ATTENTION.choose(torch.device("cpu"))[0] == "torch"
    args = window_inputs(9, 3, 2)
    close(through_the_entry_point(*args)[0], window_reference(*args)[0])
    assert not recwarn


def test_mismatched_shapes_are_named():
    q, keys, values, positions, *_ = window_inputs(9, 3, None)
    with pytest.raises(ValueError, match="`values` has shape"):
        attend_window(q, keys, values[:, 1:], positions)
    with pytest.raises(ValueError, match="do not fit queries"):
        attend_window(q[:, :, :3], keys, values, positions)


@pytest.mark.parametrize(
    ("earlier", "length", "per_group", "width"),
    [(0, 1, 1, 6), (0, 70, 3, 64), (131, 1, 4, 64), (200, 1, 7, 72), (65, 2, 2, 128), (90, 40, 2, 10)],
)
def test_full_attention_matches_its_reference(earlier, length, per_group, width, build):
    q = torch.randn(2, length, 2 * per_group, width)
    keys, values = torch.randn(2, 2, earlier + length, 2, width)
    ragged = torch.tensor([[earlier], [earlier // 3]]) + torch.arange(length)
    for positions in (None, ragged):
        expected, *found = (kernel(q, keys, values, positions)[0] for kernel in FULL_ATTENTION.kernels.values())
        for each in found:
            close(each, expected)
