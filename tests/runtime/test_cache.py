"""Caches can be copied, indexed, rolled back, differentiated, saved and loaded."""

import copy
import pickle
import re

import pytest
import torch
from helpers import ROOT, close, tiny, tokens
from transformers import DynamicCache

from read_twice import JRTCache
from read_twice.runtime.layer_states import ANY_LENGTH, STATE_KINDS, flatten_state

IDS = tokens(3, 20)
PREFIX = torch.tensor([8, 3, 5])


def read(model, length=10):
    return model(IDS[:, :length], prefix_lengths=PREFIX, use_cache=True).cache


def rest(model, start=10):
    return model(IDS, prefix_lengths=PREFIX).logits[:, start:]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
@torch.no_grad()
def test_copies_are_independent(model, duplicate):
    cache = read(model)
    twin = duplicate(cache)
    model(tokens(3, 1), cache=cache)
    close(model(IDS[:, 10:], cache=twin).logits, rest(model))
    assert (cache.get_seq_length(), twin.get_seq_length()) == (11, 20)


def test_rows_can_be_repeated_selected_and_reordered(model):
    cache = read(model)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([0, 1, 4]))
    cache.reorder_cache(torch.tensor([2, 0, 1, 1]))
    close(model(IDS[[2, 0, 0, 0], 10:], cache=cache).logits, rest(model)[[2, 0, 0, 0]])
    with pytest.raises(ValueError, match="4 rows and the input has 3"):
        model(IDS, cache=cache)
    cache.reset()
    close(model(IDS, cache=cache, prefix_lengths=PREFIX).logits, rest(model, 0))


@torch.no_grad()
def test_cropping_restores_an_earlier_state(model, backend):
    cache = read(model)
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-1)
    cache.activate_past_recording()
    model(torch.cat([IDS[:, 10:13], tokens(3, 2)], dim=1), cache=cache)
    model(tokens(3, 1), cache=cache)
    cache.crop(0)
    cache.crop(-2)
    cache.crop(13)
    assert cache.get_seq_length() == 13
    close(model(IDS[:, 13:], cache=cache).logits, rest(model, 13))


def test_the_prefix_cannot_be_cropped():
    model, cache = tiny("jrt"), JRTCache()
    cache.activate_past_recording()
    model(IDS, cache=cache, prefix_lengths=PREFIX)
    with pytest.raises(ValueError, match="inside the prefix"):
        cache.crop(7)
    cache.crop(8)
    close(model(IDS[:, 8:], cache=cache).logits, rest(model, 8))


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradients_flow_through_a_cache(model, checkpointing, backend):
    parameters = list(model.train().parameters())
    expected = torch.autograd.grad(rest(model, 12).square().sum(), parameters)
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    cache = read(model)
    for token in IDS[:, 10:12].split(1, dim=1):
        model(token, cache=cache)
    found = torch.autograd.grad(model(IDS[:, 12:], cache=cache).logits.square().sum(), parameters)
    for pair in zip(found, expected, strict=True):
        close(*pair, 1e-3)
    assert not any(tensor.requires_grad for tensor in cache.detach()._named_tensors().values())


def test_other_kinds_of_cache_are_refused(model):
    with pytest.raises(TypeError, match=model.cache_class.__name__):
        model(IDS, past_key_values=DynamicCache())


def test_every_layers_state_has_its_name_and_its_declared_shapes(model):
    for block, state in zip(model.model.layers, read(model).snapshot.states, strict=True):
        assert type(state) is STATE_KINDS[block.state_kind]
        assert [tuple(tensor.shape) for tensor in flatten_state(state)] == [
            (3, *(10 if size == ANY_LENGTH else size for size in shape)) for shape in block.state_shapes
        ]


def test_only_the_cache_touches_its_private_fields():
    private = "|".join(name for name in vars(JRTCache()) if name.startswith("_"))
    sources = [path for path in (ROOT / "src").rglob("*.py") if path.parts[-2:] != ("runtime", "cache.py")]
    assert "_snapshot" in private
    assert not [path for path in sources if re.search(rf"\.({private})\b", path.read_text())]
