"""Whole JRT layers as native calls, against the modules. test_layer_ops.py has Mamba-2's, and the hooks."""

from unittest import mock

import pytest
import torch
from helpers import close, tiny, tokens

from read_twice.kernels import extension

pytestmark = pytest.mark.skipif(not extension.builds(), reason="the native extension is not built")
WINDOW_ONLY = {"use_linear_branch": False, "layer_overrides": None, "use_encoder": False}
MODELS = [
    ("jrt", {}),
    ("based", {"attention_bias": True, "conv_bias": False, "mlp_in_bias": True, "intermediate_size": 50}),
    ("jrt", {"intermediate_size": 0, "partial_rotary_factor": 0.5}),
    ("hybrid", {}),
    ("mixed", {}),
    ("mixed", {"mlp_type": "squared_relu", "mlp_bias": True, "gated_norm": "before_gate"}),
    ("mixed", {"layer_types": ["full_attention", "linear_attention", "gated_delta"], "gated_norm": "none"}),
    ("hybrid", WINDOW_ONLY | {"use_qk_norm": True, "num_sink_tokens": 3}),
]


@torch.no_grad()
def read(model, steps=6):
    """A padded prompt, a padded piece, and steps, of which one row sits one out."""
    mask = torch.arange(7) >= torch.tensor([[0], [5]])
    output = model(tokens(2, 7), mask, prefix_lengths=[2, 1])
    logits, cache = [output.logits[:, -1]], output.cache
    logits.append(model(tokens(2, 3), mask[:, -3:].flip(0), cache=cache).logits[:, -1])
    for step in range(steps):
        mask = torch.tensor([[1], [step != 2]])
        logits.append(model(tokens(2, 1, seed=step), mask, cache=cache).logits[:, -1])
    return torch.stack(logits).float()


@pytest.mark.parametrize(("kind", "options"), MODELS, ids=str)
def test_native_layers_match_the_modules(kind, options, build, monkeypatch):
    found, narrow = read(tiny(kind, **options)), read(tiny(kind, **options).half())
    monkeypatch.setenv("READ_TWICE_BACKEND", "torch")
    expected = read(tiny(kind, **options))
    close(found, expected)
    close(narrow, expected, 5e-2)


@pytest.mark.parametrize(
    ("kind", "options"), [("ssm", {}), ("mixed", {}), ("hybrid", WINDOW_ONLY)], ids=["scan", "mixed", "window"]
)
@pytest.mark.parametrize("left_over", [1, 50])
@torch.no_grad()
def test_a_prompt_of_several_blocks(kind, options, left_over, build, monkeypatch):
    """`build` has three threads, and each takes 192 rows at a time."""
    model, ids = tiny(kind, **options), tokens(1, 2 * 3 * 192 + left_over)

    def with_a_step_after():
        output = model(ids)
        return torch.cat([output.logits, model(ids[:, :1], cache=output.cache).logits], dim=1)

    found = with_a_step_after()
    monkeypatch.setenv("READ_TWICE_BACKEND", "torch")
    close(found, with_a_step_after())


def test_a_step_is_one_native_call_a_layer(model, monkeypatch):
    cache, module = model(tokens(1, 5), prefix_lengths=[5]).cache, mock.Mock(wraps=extension.load())
    with torch.no_grad():
        model(tokens(1, 1), cache=cache.copy())  # so that the checks on first use are over
        monkeypatch.setattr(extension, "builds", lambda: {"watched": module})
        model(tokens(1, 1), cache=cache)
    *layers, norm, head = (call[0] for call in module.method_calls)
    assert (norm, head) == ("norm", "linear")
    assert len(layers) == model.config.num_hidden_layers


def test_a_hook_that_is_added_while_generating_runs(model):
    hook = mock.Mock(return_value=None)

    def add_it(ids, scores):
        if ids.shape[1] == 6:
            model.model.layers[-1].mixer.register_forward_hook(hook)
        return scores

    model.generate(tokens(1, 4), max_new_tokens=6, logits_processor=[add_it])
    assert hook.call_count == 3
