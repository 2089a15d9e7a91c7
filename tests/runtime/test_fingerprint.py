"""No model continues another's state, or its own from before it changed."""

import gc
from unittest import mock

import pytest
import torch
from helpers import close, tiny, tokens
from peft import LoraConfig, get_peft_model
from torch import nn

from read_twice import GatedSSMCache
from read_twice.runtime import fingerprint as fingerprints
from read_twice.runtime.fingerprint import fingerprint, identify

IDS = tokens(2, 14)


def wide(seed=0):
    """Its projections are large enough to be sampled."""
    return tiny("ssm", seed, hidden_size=48)


@torch.no_grad()
def read(model):
    return model(IDS[:, :10], use_cache=True).cache


def projection(model):
    return model.model.layers[1].mixer.out_proj


@torch.no_grad()
def nudged(model):
    projection(model).weight += 1e-4
    return model


def nudged_through_data(model):
    projection(model).weight.data += 1e-4
    return model


def with_one_gate_moved(model):
    model.model.layers[0].mixer.gate_bias.A_log.data[3] += 1
    return model


def scaled(model):
    model.scale_decay(0.5, layers=1, heads=2)
    return model


def adapted(model):
    return get_peft_model(model, LoraConfig(target_modules=["out_proj"], init_lora_weights=False))


def merged(model):
    return adapted(model).merge_and_unload()


def after_a_fused_step(model):
    model(IDS, labels=IDS).loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    return model


CHANGES = [nudged, nudged_through_data, with_one_gate_moved, scaled, adapted, merged, after_a_fused_step]
CHANGES += [lambda model: model.bfloat16(), lambda _: tiny("ssm", hidden_size=48, time_step_limit=[0, 0.01])]


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_refuses_a_state_that_is_live_copied_or_saved(change, tmp_path):
    model = wide()
    live = read(model)
    live.save(tmp_path / "state")
    other = change(model)
    for cache in (live, live.copy(), GatedSSMCache.load(tmp_path / "state")):
        with pytest.raises(ValueError, match="another model"):
            other(IDS[:, 10:], cache=cache)
        with pytest.raises(ValueError, match="another model"):
            other.generate(IDS[:, 10:], cache=cache, max_new_tokens=1)
    assert live.get_seq_length() == 10
    read(other).save(tmp_path / "new")
    other(IDS[:, 10:], cache=GatedSSMCache.load(tmp_path / "new"))


def test_only_active_adapters_count():
    model = wide()
    plain, expected = read(model), model(IDS).logits[:, 10:]
    model = adapted(model)
    tuned = read(model)
    with model.disable_adapter():
        close(model(IDS[:, 10:], cache=plain).logits, expected)
        with pytest.raises(ValueError, match="another model"):
            model(IDS[:, 10:], cache=tuned)
    model(IDS[:, 10:], cache=tuned)


def test_a_model_in_the_place_of_a_freed_one_is_checked():
    cache = read(wide())
    gc.collect()
    with pytest.raises(ValueError, match="another model"):
        wide(seed=1)(IDS[:, 10:], cache=cache)


@pytest.mark.parametrize("in_training", [False, True])
def test_truncated_backpropagation_spans_updates_but_not_other_changes(in_training):
    model = wide().train(in_training)
    optimizer, cache = torch.optim.SGD(model.parameters(), 0.01), GatedSSMCache()
    for piece in IDS.split(4, dim=1):
        model(piece, labels=piece, cache=cache).loss.backward()
        optimizer.step()
        cache = cache.detach()
    assert cache.get_seq_length() == 14
    with pytest.raises(ValueError, match="another model"):
        scaled(model)(IDS, cache=cache)


def test_unchanged_weights_are_hashed_once():
    model = wide()
    with mock.patch.object(fingerprints, "_hashes", wraps=fingerprints._hashes) as hashed:
        model.generate(IDS, cache=read(model).copy(), max_new_tokens=3)
        model.generate(IDS, max_new_tokens=3)
        assert hashed.call_count == 1
        read(nudged(model))
        assert hashed.call_count == 2


def test_a_model_made_under_inference_mode_has_a_fingerprint():
    with torch.inference_mode():
        model = wide()
    assert fingerprint(model.model) == fingerprint(wide().model)


def with_other_projections(model):
    for module in model.model.modules():
        if isinstance(module, nn.Linear):
            module.weight.data.neg_()
    return model


def quantised_by_torch(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


def quantised_by_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


class Int8Weight(torch.Tensor):
    """A weight as torchao's are made: a wrapper around other tensors, which supports little but the projection."""

    def __new__(cls, codes):
        weight = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        weight.codes = codes
        return weight

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return function(args[0], args[1].codes / 64, *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function is torch.ops.aten.detach.default
        return cls(args[0].codes)


def quantised_into_subclasses(model):
    for module in model.model.modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(Int8Weight((module.weight * 64).round().to(torch.int8)), requires_grad=False)
    return model


class InBuffers(nn.Module):
    """A projection as GPTQ and AWQ store them."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("qweight", (linear.weight * 64).round().to(torch.int8))

    def forward(self, x):
        return x @ self.qweight.float().T / 64


def quantised_into_buffers(model):
    for block in model.model.layers:
        block.mixer.in_proj, block.mixer.out_proj = InBuffers(block.mixer.in_proj), InBuffers(block.mixer.out_proj)
    return model


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    "quantise", [quantised_by_torch, quantised_by_torchao, quantised_into_subclasses, quantised_into_buffers]
)
@torch.no_grad()
def test_quantised_weights_count(quantise, tmp_path):
    read(quantise(wide())).save(tmp_path / "state")
    assert quantise(wide())(IDS[:, 10:], cache=GatedSSMCache.load(tmp_path / "state")).logits.isfinite().all()
    with pytest.raises(ValueError, match="another model"):
        quantise(with_other_projections(wide()))(IDS[:, 10:], cache=GatedSSMCache.load(tmp_path / "state"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_state_that_the_first_release_signed_for_a_quantised_model_is_accepted():
    model = quantised_by_torch(wide())
    identity, old = identify(model.model), GatedSSMCache()
    assert identity.first_fingerprint != identity.fingerprint
    old.__setstate__({"_snapshot": read(model).snapshot, "_fingerprint": identity.first_fingerprint})
    close(model(IDS[:, 10:], cache=old).logits, model(IDS[:, 10:], cache=read(model)).logits)
