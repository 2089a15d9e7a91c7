"""Native code runs only while the Python is what it was written for.

After changing mirrored Python, make the kernels agree with it, and run this file as a script to record it.
"""

import importlib.util
import json
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from read_twice.kernels import mirror
from read_twice.kernels.delta_rule.op import DELTA_RULE
from read_twice.kernels.layer_ops.op import LAYER_STEPS
from read_twice.kernels.prefix_attention import features
from read_twice.modeling_gated_ssm import model as ssm
from read_twice.modeling_jrt import distilled
from read_twice.modeling_jrt import model as jrt
from read_twice.runtime import causal_lm, layers
from read_twice.runtime.backbone import RecurrentBackbone
from read_twice.runtime.block import RecurrentBlock
from read_twice.runtime.quantization import QuantizedEmbedding, QuantizedLinear

CLASSES = [
    RecurrentBlock, QuantizedLinear, QuantizedEmbedding, layers.RMSNorm, layers.ShortConv, *ssm.MLPS.values(),
    ssm.SSMMixer, ssm.DeltaMixer, jrt.GatedConv, jrt.PrefixLinearAttention, distilled.HybridAttention,
]  # fmt: skip
OPERATORS = [*jrt.JRTModel.operators, ssm.SSD_SCAN, DELTA_RULE, LAYER_STEPS]


def digests():
    plain = [function for each in OPERATORS for _, function in each.plain_functions]
    surveys = [mirror.Survey(root) for root in (*CLASSES, *plain)]
    surveys.append(mirror.Survey(causal_lm.RecurrentCausalLM, causal_lm.HEAD_METHODS))
    surveys.append(mirror.Survey(RecurrentBackbone, causal_lm.BACKBONE_METHODS))
    found = {title: binding.digest for each in surveys for title, binding in each.bindings.items()}
    return {title: found[title] for title in sorted(found) if found[title] != mirror.ANOTHERS}


if __name__ == "__main__":
    mirror.TABLE.write_text(json.dumps(digests(), indent=0) + "\n")
    sys.exit()

from helpers import KINDS, close, tiny, tokens  # noqa: E402


def test_the_table_records_todays_python():
    assert digests() == mirror.recorded_digests(), __doc__
    assert "assigned" not in digests().values()  # or another assignment to that method would go unnoticed


@pytest.mark.parametrize("kind", KINDS)
def test_an_unchanged_model_decodes_natively(kind):
    model = tiny(kind)
    with torch.no_grad():
        assert model._native_steps(model(tokens(1, 3), prefix_lengths=torch.tensor([3])).cache, 1) is not None


def stepwise_logits(model, ids):
    """Those that `generate`'s own loop chooses from."""
    seen = []
    watcher = lambda _, scores: seen.append(scores.clone()) or scores  # noqa: E731
    written = model.generate(ids, max_new_tokens=4, min_new_tokens=4, logits_processor=[watcher])
    return written, torch.stack(seen, dim=1)


def scaled(function, change):
    return lambda *args, **kwargs: change(function(*args, **kwargs))


def own_gate(model, patch):
    class OwnGate(ssm.GateBias):
        def forward(self, dt):
            step, rate = super().forward(dt)
            return step, 30 * rate

    for block in model.model.layers:
        block.mixer.gate_bias.__class__ = OwnGate


def doubled_output(mixed):
    return mixed._replace(output=2 * mixed.output)


def on_the_instance(model, patch):
    mixer = model.model.layers[0].mixer
    mixer._gate = scaled(mixer._gate, torch.neg)


def on(owner, name, change):
    return lambda model, patch: patch.setattr(owner, name, scaled(getattr(owner, name), change))


EDITS = {
    "GateBias.forward": ("ssm", on(ssm.GateBias, "forward", lambda out: (out[0], 30 * out[1]))),
    "PrefixLinearAttention.forward": ("based", on(jrt.PrefixLinearAttention, "forward", doubled_output)),
    "model.scan": ("ssm", on(ssm, "scan", lambda out: (out[0].tanh(), out[1]))),
    "layers.gated": ("based", on(layers, "gated", torch.neg)),
    "OwnGate": ("ssm", own_gate),
    "SSMMixer._gate": ("ssm", on_the_instance),
    "settings of post_attention": (
        "based",
        lambda model, _: setattr(model.model.layers[0].post_attention_layernorm, "eps", 9),
    ),
    "_run_layers": ("ssm", on(RecurrentBackbone, "_run_layers", lambda out: (-out[0], out[1]))),
    "build_feature_table": (
        "based",
        lambda _, patch: patch.setattr(features.build_feature_table, "__code__", first_order_table.__code__),
    ),
}


def first_order_table(feature_dim, device):
    first, second = torch.triu_indices(feature_dim + 1, feature_dim + 1, device=device)
    return first, second, torch.where(second == 0, 1.0, torch.where(first == second, 3.0, 0.0))


@pytest.mark.parametrize("name", EDITS)
def test_generate_computes_what_the_changed_python_trains(name, monkeypatch):
    kind, edit = EDITS[name]
    model = tiny(kind)
    ids = tokens(1, 6)
    before = model(ids).logits
    stepwise_logits(model, ids)  # so that whatever is remembered of the unchanged model could go stale
    edit(model, monkeypatch)
    with pytest.warns(UserWarning, match=f"slower.*{name}"):
        written, found = stepwise_logits(model, ids)
    trained = model(written[:, :-1]).logits  # with gradients, so by the modules
    assert not torch.allclose(trained[:, :6], before, atol=1e-3)
    close(found[:, 1:].nan_to_num(neginf=0), trained[:, 6:].masked_fill(found[:, 1:].isinf(), 0))


def test_an_assignment_to_torchs_projection_counts_too(monkeypatch):
    model = tiny("ssm")
    with torch.no_grad():
        before = model(tokens(1, 4)).logits
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: 0 * x @ self.weight.T)
        assert before.any()
        assert not model(tokens(1, 4)).logits.any()


@pytest.mark.parametrize(
    ("old", "new", "edit"),
    [
        ("F.relu(", "F.elu(", "SquaredReLU.forward"),
        ("multiplier == 1 else", "multiplier == 2 else", "runtime.layers.multiplied"),
        ("x: Tensor, multiplier: float) -> Tensor:", 'x, multiplier):\n    """Words."""\n    # More words.', None),
    ],
)
def test_an_edit_to_the_source_counts_unless_it_is_only_words(old, new, edit, tmp_path):
    source = Path(layers.__file__).read_text()
    assert old in source
    (path := tmp_path / "layers.py").write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location(layers.__name__, path)
    spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
    assert mirror.survey(edited.SquaredReLU).edit == edit


def test_a_hook_or_an_adapter_needs_no_warning():
    model = tiny("ssm")
    model.model.layers[0].register_forward_hook(lambda *_: None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert model.generate(tokens(1, 3), max_new_tokens=2, min_new_tokens=2).shape == (1, 5)
