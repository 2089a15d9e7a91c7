"""Feature maps, gates and mixers that users register."""

import pytest
import torch
from helpers import close, tiny, tiny_config, tokens
from own_parts import CHANGES, changed
from torch.nn import functional as F

import read_twice
from read_twice.configuration.registry import REGISTERED
from read_twice.kernels.prefix_attention.features import build_feature_table, feature_count

pytestmark = pytest.mark.filterwarnings("ignore:The model runs in Python")


@pytest.fixture(autouse=True)
def empty_registry():
    yield
    REGISTERED.clear()


def prefix(*lengths):
    return {"prefix_lengths": torch.tensor(lengths)}


@pytest.mark.parametrize("name", CHANGES)
def test_a_part_trains_and_keeps_the_invariants(name, tmp_path):
    model = changed(name)
    ids = tokens(2, 70)  # more than a chunk
    whole = model(ids, **prefix(3, 3)).logits
    whole.square().sum().backward()
    own = [part for part in model.modules() if hasattr(part, "registered_as")]
    assert own
    assert all(weight.grad.abs().sum() > 0 for part in own for weight in part.parameters())

    with torch.no_grad():
        cache = model(ids[:, :66], **prefix(3, 3)).cache
        cache.save(tmp_path / "state")
        cache = type(cache).load(tmp_path / "state")
        cache.activate_past_recording()
        model(tokens(2, 3, seed=5).index_copy(1, torch.tensor([0]), ids[:, 66:67]), cache=cache)
        cache.crop(-2)
        close(torch.cat([model(ids[:, [t]], cache=cache).logits for t in (67, 68, 69)], dim=1), whole[:, 67:])

        mask = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1], [1] * 8])
        padded = torch.zeros_like(mask).masked_scatter(mask == 1, torch.cat([ids[0, :5], ids[1, :8]]))
        close(model(padded, mask, **prefix(3, 3)).logits[mask == 1], torch.cat([whole[0, :5], whole[1, :8]]))
        positions = torch.tensor([[*range(5), *range(8)]])
        packed = model(padded[mask == 1][None], position_ids=positions, prefix_mask=positions < 3).logits[0]
        close(packed, torch.cat([whole[0, :5], whole[1, :8]]))

    written = model.generate(ids[:, :3], max_new_tokens=4, min_new_tokens=4)
    assert torch.equal(written[:, 3:], model(written[:, :-1], **prefix(3, 3)).logits[:, 2:].argmax(-1))


class Taylor(read_twice.FeatureMap):
    def __init__(self, heads, feature_dim):
        super().__init__(heads, feature_dim)
        self.features = feature_count(feature_dim)

    def forward(self, x):
        first, second, weight = build_feature_table(x.shape[-1], x.device)
        x = F.pad(x, (1, 0), value=1.0)
        return x[..., first] * x[..., second] * weight.sqrt()


class Halved(read_twice.Gate):
    def forward(self, x, log_gate):
        return log_gate / 2


@pytest.mark.parametrize("kind", ["jrt", "based", "mixed"])
def test_a_part_that_restates_the_model_gives_its_logits_and_gradients(kind):
    read_twice.register("restated", Halved if kind == "mixed" else Taylor)
    stock = tiny(kind)
    own = tiny(kind, **{"gate" if kind == "mixed" else "feature_map": "restated"})
    own.load_state_dict(stock.state_dict())
    if kind == "mixed":
        stock.scale_decay(0.5)
        close(read_twice.forget_gates(own, tokens(2, 9)), read_twice.forget_gates(stock, tokens(2, 9)))
    logits = [model(tokens(2, 70), **prefix(5, 9)).logits for model in (own, stock)]
    close(*logits)
    for each in logits:
        each.square().sum().backward()
    for found, expected in zip(own.parameters(), stock.parameters(), strict=True):
        close(found.grad, expected.grad, 1e-3)


@pytest.mark.filterwarnings("default")
def test_it_says_why_it_is_slower():
    for name, part in (("gate", "Reset"), ("map", "Softmaxes"), ("mixer in a JRT", "RunningMean")):
        with pytest.warns(UserWarning, match=f"slower.*uses {part}"):
            changed(name).generate(tokens(1, 3), max_new_tokens=2, min_new_tokens=2)


def test_mistakes_are_named():
    for kind, field in (("jrt", "feature_map"), ("ssm", "gate")):
        with pytest.raises(ValueError, match=f"`{field}` holds 'relu'.*read_twice.register"):
            tiny_config(kind, **{field: "relu"})
    read_twice.register("halved", Halved)
    with pytest.raises(ValueError, match="`feature_map` holds 'halved'"):
        tiny_config("jrt", feature_map="halved")
    with pytest.raises(ValueError, match="subclass of FeatureMap"):
        read_twice.register("linear", torch.nn.Linear)
    with pytest.raises(ValueError, match="built-in"):
        read_twice.register("conv", Halved)

    read_twice.register("share", type("Share", (read_twice.Gate,), {"forward": lambda _, x, gate: gate.exp()}))
    with pytest.raises(ValueError, match="Share must return a logarithm"):
        tiny("ssm", gate="share")(tokens(1, 3))
    read_twice.register("wide", type("Wide", (read_twice.FeatureMap,), {"forward": lambda _, x: x.repeat(1, 1, 1, 2)}))
    with pytest.raises(ValueError, match=r"`self.features`, now 3"):
        tiny("based", feature_map="wide")(tokens(1, 3))
