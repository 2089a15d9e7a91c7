"""The hybrid layer, and Transformers converted to it."""

import pytest
import torch
from helpers import close, tiny, tiny_config, tiny_teacher, tokens

from read_twice.conversion.loading import load_model
from read_twice.conversion.teacher import PRESETS, Preset, build_hybrid, hybrid_config, load_teacher, window_control
from read_twice.runtime.attention import rotate
from read_twice.runtime.layout import Layout

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TEACHERS = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 10, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}, "num_key_value_heads": 4}),
    ("qwen2", {}),
    ("qwen3", {"head_dim": 10}),
    ("mistral", {"sliding_window": None}),
]


def converted(teacher, preset, recall_layers=(1,)):
    layers = preset.layers(teacher.config.num_hidden_layers, recall_layers)
    return build_hybrid(teacher, hybrid_config(teacher, layers, preset.encoder_length))


def state_bytes(model, length=1):
    with torch.no_grad():
        ids = torch.ones(1, length, dtype=torch.long, device=model.device)
        return model(ids, prefix_lengths=[1]).cache.nbytes


@pytest.mark.parametrize("features", [0, 3])
@pytest.mark.parametrize(("kind", "overrides"), TEACHERS, ids=str)
@torch.no_grad()
def test_a_window_that_covers_the_input_gives_the_teacher(kind, overrides, features, tmp_path):
    teacher, ids = tiny_teacher(kind, **overrides), tokens(2, 150)
    converted(teacher, Preset(146, features, 146, features)).save_pretrained(tmp_path)  # the sinks cover the rest
    model = load_model(str(tmp_path))
    close(model(ids, prefix_lengths=[90, 3]).logits, teacher(ids).logits)
    options = {"max_new_tokens": 8, "do_sample": False}
    assert torch.equal(model.generate(ids[:, :20], **options), teacher.generate(ids[:, :20], **options))
    shorter = converted(teacher, Preset(140, features, 140, features))
    assert not torch.allclose(shorter(ids).logits, teacher(ids).logits, atol=1e-2)


@pytest.mark.parametrize(("window", "sinks"), [(1, 0), (5, 3), (70, 1)])
def test_exact_attention_equals_its_definition(window, sinks):
    mixer = tiny("hybrid", num_sink_tokens=sinks).model.layers[0].mixer
    x, layout = torch.randn(1, 140, 24, requires_grad=True), Layout(1, 140, torch.zeros(1, dtype=torch.long))
    heads = mixer.heads(x)
    cos, sin = mixer.rotary.table(layout, x.device)
    keys, values = (part[0].repeat_interleave(2, dim=1) for part in (rotate(heads.k, (cos, sin)), heads.v))
    outputs, shares = [], []
    for t in range(140):
        near = range(max(0, t - window + 1), t + 1)
        far = [s for s in range(sinks) if s < near[0]]
        seen_from = [min(t, window + sinks - 1)] * len(far) + [t] * len(near)
        queries = rotate(heads.q[:, [t] * len(seen_from)], (cos[:, seen_from], sin[:, seen_from]))[0]
        weights = ((queries * keys[[*far, *near]]).sum(-1) / 6**0.5).softmax(0)
        outputs.append((weights[..., None] * values[[*far, *near]]).sum(0))
        shares.append(weights[: len(far)].sum(0))
    output, share, *_ = mixer.exact(heads, layout, None, window)
    close(output[0], torch.stack(outputs))
    close(share[0], torch.stack(shares))
    totals = output.square().sum() + share.sum(), torch.stack(outputs).square().sum() + torch.stack(shares).sum()
    close(*(torch.autograd.grad(total, x, retain_graph=True)[0] for total in totals))


@torch.no_grad()
def test_only_the_branch_reaches_past_the_window():
    ids, changed = tokens(1, 60), tokens(1, 60)
    changed[0, 20] += 1
    for has_branch in (False, True):
        model = tiny("hybrid", layer_overrides=None, use_linear_branch=has_branch)
        before, after = (model(x, prefix_lengths=[0]).logits for x in (ids, changed))
        assert torch.equal(before[:, 30:], after[:, 30:]) != has_branch


@torch.no_grad()
def test_positions_far_past_the_teachers_length_read_like_early_ones():
    model, ids = converted(tiny_teacher("llama"), Preset(9, 0, 5, 0)), tokens(1, 40)
    cache = model(ids[:, :10]).cache
    far = cache.copy()
    far.commit(far.snapshot._replace(positions=far.snapshot.positions + 10**9))
    close(model(ids, cache=far).logits[:, -10:], model(ids, cache=cache).logits[:, -10:])


def test_the_control_has_the_state_of_the_hybrid():
    teacher = tiny_teacher("llama")
    model = converted(teacher, Preset(9, 12, 5, 4))
    control = window_control(model)
    one_token = 2 * 2 * 6 * 4 * teacher.config.num_hidden_layers
    assert not control.config.has_encoder
    assert 0 <= state_bytes(control) - state_bytes(model) < one_token


@pytest.mark.parametrize(("preset", "limit"), [("faithful", 40e6), ("compact", 12e6)])
def test_presets_keep_their_state_limits_at_smollm2s_shape(preset, limit):
    count = round(30 * PRESETS[preset].layer_share)
    shape = {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    model = converted(tiny_teacher("llama", hidden_size=18, **shape), PRESETS[preset], range(count))
    assert 0.9 * limit < state_bytes(model) + 4 * 576 <= limit
    assert model.config.encoder_length


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("gemma", {}, "architecture 'gemma'"),
        ("mistral", {}, "sliding windows"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}, "'dynamic'"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding windows"),
    ],
)
def test_other_teachers_are_refused_by_name(kind, overrides, message, tmp_path):
    tiny_teacher(kind, **overrides).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        load_teacher(str(tmp_path))


@pytest.mark.parametrize(
    "overrides",
    [
        {"num_key_value_heads": 3},
        {"num_sink_tokens": -1},
        {"rope_frequencies": [1.0]},
        {"use_linear_branch": "no"},
        {"linear_log_decay": [-1.0] * 4},
    ],
    ids=str,
)
def test_impossible_fields_are_named(overrides):
    with pytest.raises(ValueError, match=next(iter(overrides))):
        tiny_config("hybrid", **overrides)


def test_a_state_is_refused_by_a_model_with_other_sinks():
    cache = tiny("hybrid")(tokens(1, 9), prefix_lengths=[3]).cache
    with pytest.raises(ValueError, match="another model"):
        tiny("hybrid", num_sink_tokens=3)(tokens(1, 1), cache=cache.copy())
