"""What only a real card can show. `./run gpu` runs these."""

import pytest
import torch
from helpers import KINDS, close, tiny, tokens
from kernel_cases import WINDOW_CASES, attention_inputs, scan_inputs, window_inputs
from torch.nn.attention import SDPBackend, sdpa_kernel

from read_twice.kernels.prefix_attention import features
from read_twice.kernels.prefix_attention.op import PREFIX_ATTENTION
from read_twice.kernels.ssd_scan.op import SSD_SCAN
from read_twice.kernels.window_attention.op import WINDOW_ATTENTION

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU with 10 GB free"),
]


def test_triton_offsets_past_two_to_the_31():
    for operator, args, place in ((PREFIX_ATTENTION, attention_inputs(70, 1), 2), (SSD_SCAN, scan_inputs(70, 1), 0)):
        args = [None if arg is None else arg.cuda() for arg in args]
        expected, values = operator.kernels["triton"](*args), args[place]
        wide = values.new_empty(1, 70, 2**25)[..., : values[0, 0].numel()].unflatten(2, values.shape[2:])
        args[place] = wide.copy_(values)
        for found, wanted in zip(operator.kernels["triton"](*args), expected, strict=True):
            close(found, wanted)
        del wide, args


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_triton_decode_never_synchronises_and_replays_as_a_cuda_graph(kind):
    model, ids = tiny(kind).cuda(), tokens(2, 14).cuda()
    whole = model(ids, prefix_lengths=[8, 5]).logits
    start = model(ids[:, :8], prefix_lengths=[8, 5]).cache
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    cache = start.copy()
    for t in range(8, 14):
        torch.compiler.cudagraph_mark_step_begin()
        close(compiled(ids[:, t : t + 1].clone(), cache=cache).logits[:, 0], whole[:, t], 1e-2)
        cache.batch_repeat_interleave(1)  # copies the state out of the graph's memory, which the next replay reuses
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = model(ids[:, 8:9], cache=start).logits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    close(found[:, 0], whole[:, 8], 1e-2)


@pytest.mark.parametrize("sinks", [None, 0, 3])
@pytest.mark.parametrize("case", [*WINDOW_CASES, {"length": 600, "memory": 300}], ids=str)
def test_window_attention_is_fused_and_never_synchronises(case, sinks):
    args = [x if x is None else x.cuda() for x in window_inputs(sinks=sinks, width=64, **case)]
    leaves = [x.requires_grad_() for x in args if x is not None and x.is_floating_point()]
    expected = WINDOW_ATTENTION.kernels["reference"](*args)
    seeds = [torch.randn_like(result) for result in expected]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            found = WINDOW_ATTENTION(args[0], 64, *args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    gradients = [torch.autograd.grad(results, leaves, seeds) for results in (found, expected)]
    for a, b in zip([*found, *gradients[0]], [*expected, *gradients[1]], strict=True):
        close(a, b, 1e-2)


@pytest.mark.filterwarnings("ignore:.*OutOfResources")
def test_the_widest_heads_train_on_any_card():
    for operator, args in (
        (PREFIX_ATTENTION, attention_inputs(70, dim=32, width=256)),
        (SSD_SCAN, scan_inputs(70, size=256, width=256)),
    ):
        args = [None if arg is None else arg.cuda().requires_grad_() for arg in args]
        results = operator(args[0], 256, *args), operator.kernels["torch"](*args)
        close(*(torch.autograd.grad(outputs[-1].square().sum(), args[0])[0] for outputs in results), 1e-2)


@torch.no_grad()
def test_the_first_call_may_be_a_cuda_graph(monkeypatch):
    model, ids = tiny("based").cuda(), tokens(2, 9).cuda()
    whole, start = model(ids).logits, model(ids[:, :8]).cache
    monkeypatch.setattr(features, "_feature_tables", {})
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):  # warm up, capture, replay
        torch.compiler.cudagraph_mark_step_begin()
        close(compiled(ids[:, 8:].clone(), cache=start.copy()).logits[:, 0], whole[:, 8], 1e-2)
    assert not features._feature_tables
