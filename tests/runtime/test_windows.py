"""A window grows in place, and no copy of a state can tell."""

import pickle
import random

import pytest
import torch
from helpers import close, tiny, tokens


def keys_of(cache):
    return cache.snapshot.states[-1].window.keys


@pytest.fixture(params=["cpu", "torch"])
def hybrid(request, monkeypatch):
    monkeypatch.setenv("READ_TWICE_BACKEND", request.param)
    with torch.no_grad():
        yield tiny("hybrid", sliding_window=41)


def test_steps_copy_the_window_only_when_its_buffer_is_full(hybrid):
    cache, buffers = hybrid(tokens(2, 3), prefix_lengths=[3, 3]).cache, []
    for step in range(21):
        hybrid(tokens(2, 1, seed=step), cache=cache)
        buffers.append(keys_of(cache).untyped_storage())
    assert len({buffer.data_ptr() for buffer in buffers}) == 2
    assert keys_of(pickle.loads(pickle.dumps(cache))).untyped_storage().nbytes() == keys_of(cache).nbytes


def test_copies_crops_and_steps_in_any_order_give_the_logits_of_one_pass(hybrid):
    rng, ids = random.Random(0), tokens(1, 3)
    branches = [(hybrid(ids, prefix_lengths=[3]).cache, ids)]
    for step in range(50):
        cache, ids = branches.pop(rng.randrange(len(branches)))
        if rng.random() < 0.3:
            branches.append((cache.copy(), ids))
        if rng.random() < 0.2:
            cache.activate_past_recording()
            hybrid(tokens(1, 3, seed=99), cache=cache)
            cache.crop(-3)
        new = tokens(1, rng.choice([1, 1, 4]), seed=step)
        found, ids = hybrid(new, cache=cache).logits[:, -1], torch.cat([ids, new], dim=1)
        close(found, hybrid(ids, prefix_lengths=[3]).logits[:, -1])
        branches.append((cache, ids))


def test_a_long_call_leaves_no_long_buffer(hybrid):
    keys = keys_of(hybrid.generate(tokens(1, 100), max_new_tokens=1, return_dict_in_generate=True).cache)
    assert keys.untyped_storage().nbytes() == keys.nbytes


def test_a_state_from_inference_mode_goes_on_outside_it(hybrid):
    with torch.inference_mode():
        cache = hybrid(tokens(1, 4)[:, :3], prefix_lengths=[3]).cache
    close(hybrid(tokens(1, 4)[:, 3:], cache=cache).logits, hybrid(tokens(1, 4), prefix_lengths=[3]).logits[:, 3:])
