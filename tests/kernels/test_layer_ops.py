"""The fused CPU steps against plain torch, and that no shortcut skips a hook."""

from unittest import mock

import pytest
import torch
from helpers import close, tiny, tokens
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from read_twice.kernels import extension
from read_twice.kernels.layer_ops import native, op, plain
from read_twice.kernels.layer_ops.onednn import TrainedProjection
from read_twice.runtime.layers import project

pytestmark = pytest.mark.skipif(not extension.builds(), reason="the native extension is not built")
HAS_ONEDNN = torch.backends.mkldnn.is_available()
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
def test_projections(dtype, build):
    streamed = (1, 768, 131), (3, 37, 5), (12, 64, 600), (2, 1, 1)
    for rows, inputs, outputs in (*streamed, (13, 37, 5), (32, 70, 13), (33, 70, 13), (150, 3000, 20)):
        x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs).to(dtype)
        for scale in (1, 1e-6):  # float16 has subnormal numbers there
            narrow = (weight * scale).to(dtype)
            close(native.linear_native(x, narrow, None) / scale, F.linear(x, narrow.float()) / scale, 1e-5)
        close(native.linear_native(x, narrow, bias), F.linear(x, narrow.float(), bias.float()), 1e-5)


@pytest.mark.parametrize("slow_torch", [False, True])
def test_many_rows_leave_torch_only_where_it_is_slow(slow_torch, monkeypatch):
    x, weight = torch.randn(2, 40, 256), torch.randn(256, 256, requires_grad=True)
    op.runs_natively(x)  # the first-use check calls the kernel too
    monkeypatch.setattr(op, "outruns_torch", lambda: slow_torch)
    with torch.no_grad(), mock.patch.object(op, "linear_native", wraps=native.linear_native) as called:
        close(op.linear(x, weight, None), F.linear(x, weight), 1e-5)
    assert called.called == slow_torch
    with torch.autocast("cpu"):
        assert op.linear(x, weight, None).dtype == torch.bfloat16
    assert ("Trained" in op.linear(x, weight, None).grad_fn.name()) == (slow_torch and HAS_ONEDNN)


@pytest.mark.skipif(not HAS_ONEDNN, reason="this torch has no oneDNN")
@pytest.mark.parametrize("trained", [(0, 1, 2), (0,), (1,), (2,)])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_gradients_of_a_projection(trained, checkpointed):
    args = [torch.randn(3, 31, 90)[:, 1:, :37], torch.randn(21, 37), torch.randn(21)]
    leaves, apply = [args[index].requires_grad_() for index in trained], TrainedProjection.apply
    found, expected = checkpoint(apply, *args, use_reentrant=False) if checkpointed else apply(*args), F.linear(*args)
    close(found, expected, 1e-5)
    assert checkpointed or (found.grad_fn.saved_tensors[0] is not None) == (1 in trained)
    for seed in (torch.randn(21, 3, 30).permute(1, 2, 0), torch.ones(()).expand(3, 30, 21)):
        pairs = (torch.autograd.grad(output, leaves, seed, retain_graph=True) for output in (found, expected))
        for a, b in zip(*pairs, strict=True):
            close(a, b, 1e-5)


@pytest.mark.skipif(not HAS_ONEDNN, reason="this torch has no oneDNN")
def test_a_model_trains_alike_on_either_product(model, monkeypatch):
    def gradients(slow_torch):
        monkeypatch.setattr(op, "outruns_torch", lambda: slow_torch)
        loss = model(ids, prefix_lengths=[35, 35]).logits.logsumexp(-1).sum()
        return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    ids = tokens(2, 50)
    monkeypatch.setattr(op, "MIN_WEIGHTS", 0)
    with mock.patch.object(TrainedProjection, "apply", wraps=TrainedProjection.apply) as called:
        for a, b in zip(gradients(True), gradients(False), strict=True):
            close(a, b, 1e-4)
    assert called.called


def check_both_passes(fast, definition, *args):
    leaves = [arg.requires_grad_() for arg in args if arg is not None and arg.is_floating_point()]
    found, (expected,) = fast(*args), definition(*args)
    assert "Fast" in found.grad_fn.name()
    close(found, expected, 1e-5)
    seed = torch.randn_like(expected)
    for a, b in zip(*(torch.autograd.grad(output, leaves, seed) for output in (found, expected)), strict=True):
        close(a, b, 1e-4 if b.dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
def test_norms(dtype, gated, build):
    for length, width, groups in ((1, 64, 1), (40, 63, 3), (5, 3, 1)):
        x, gate = (torch.randn(2, length, 2 * width) * 40)[..., :width], torch.randn(2, length, width) * 40
        check_both_passes(
            lambda *args, groups=groups: op.norm(*args, 1e-5, groups),
            lambda *args, groups=groups: plain.norm_plain(1e-5, groups, *args),
            x.detach(), gate if gated else None, torch.randn(width).to(dtype),
        )  # fmt: skip


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("packed", [False, True])
def test_convolutions(dtype, packed, build):
    for length, channels, kernel in ((1, 64, 4), (40, 37, 3), (2, 5, 6), (7, 9, 1)):
        x, tail = torch.randn(2, length, channels) * 3, torch.randn(2, kernel - 1, channels)
        weight, bias = torch.randn(channels, 1, kernel).to(dtype), torch.randn(channels).to(dtype)
        positions = torch.arange(2 * length).view(2, length) % 6 if packed else None
        check_both_passes(op.conv, plain.conv_plain, x, tail, weight, None if packed else bias, positions)


def test_a_parameter_of_the_wrong_size_never_reaches_native_code():
    with pytest.raises(ValueError, match="should be 12 contiguous"):
        native.linear_native(torch.ones(1, 4), torch.ones(3, 5), None)


@torch.no_grad()
def step(model, batch=2):
    cache = model(tokens(batch, 5), prefix_lengths=[5] * batch).cache
    return torch.cat([model(tokens(batch, 1, seed=seed), cache=cache).logits for seed in range(3)]).float()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options", [{}, {"use_bias": True, "use_conv_bias": False, "conv_kernel": 1, "time_step_limit": [0.02, 0.05]}]
)
@pytest.mark.parametrize("batch", [1, 14])
def test_the_fused_mamba_step(dtype, options, batch, build, monkeypatch):
    model, module = tiny("ssm", **options).to(dtype), extension.load()
    with mock.patch.object(module, "ssm_layer", wraps=module.ssm_layer) as fused:
        found = step(model, batch)
    assert fused.call_count >= 6  # and twice for a prompt, unless torch multiplies its rows faster
    monkeypatch.setenv("READ_TWICE_BACKEND", "reference")
    close(found, step(model.float(), batch), 1e-4 if dtype == torch.float32 else 5e-2)


def test_no_shortcut_skips_a_hook(model):
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.ModuleList) and "adapter" not in name:
            for register in (module.register_forward_hook, module.register_forward_pre_hook):
                hook = mock.Mock(return_value=None)
                with register(hook):
                    step(model)
                assert hook.call_count == (1 if "encoder" in name else 4), name
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        step(model)
    assert seen.count(next(m for m in model.model.modules() if isinstance(m, torch.nn.Linear))) == 4


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_no_shortcut_skips_a_backward_hook(model):
    def backward():
        model(tokens(2, 5), prefix_lengths=[3, 3]).logits.sum().backward()

    projections = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    for register in (torch.nn.Module.register_full_backward_hook, torch.nn.Module.register_full_backward_pre_hook):
        hook = mock.Mock(return_value=None)
        handles = [register(module, hook) for module in projections]
        backward()
        assert hook.call_count == len(projections)
        for handle in handles:
            handle.remove()
    everywhere = torch.nn.modules.module
    for register in (everywhere.register_module_full_backward_hook, everywhere.register_module_full_backward_pre_hook):
        hook = mock.Mock(return_value=None)
        with register(hook):
            project(projections[0], torch.ones(1, 2, 24, requires_grad=True)).sum().backward()
        assert hook.call_count == 1
