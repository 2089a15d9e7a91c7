"""The store, and that what comes from it is bit for bit what would have been computed."""

from unittest import mock

import pytest
import torch
from helpers import close, tiny, tokens
from selection_helpers import selecting

from read_twice.documents.stored_states import LRUCache, StoredState, StoredStates
from read_twice.runtime.generate import prefill
from read_twice.runtime.plan import ReadingPlan
from read_twice.server.job import ClientLeft

MARK, PIECE = 1, 20


def go_on():
    pass


def states_of(model, capacity=2**20):
    model.generation_config.prefill_chunk_size = PIECE
    return StoredStates(model, {MARK}, LRUCache(capacity))


def logits_after(states, ids, status):
    cache, reused = states.read(ids, status)
    return prefill(states.model, torch.tensor([ids]), cache=cache)[1], reused


@torch.no_grad()
def test_the_least_recently_used_entry_goes_first():
    caches = [StoredState(tiny("ssm")(tokens(1, 3)).cache) for _ in range(3)]
    store = LRUCache(int(2.5 * caches[0].fixed.nbytes))
    store.put(b"a", caches[0])
    store.put(b"b", caches[1])
    store.get(b"a")
    store.put(b"c", caches[2])
    assert [store.get(key) is not None for key in (b"a", b"b", b"c")] == [True, False, True]


def test_the_states_of_all_a_chats_turns_share_their_keys_and_values():
    states = StoredStates(selecting(), {257}, LRUCache(2**26))
    chat = list(range(200))
    for turn in range(8):
        chat += [turn] * 19 + [257]
        cache, _ = states.read([*chat, 3], go_on)
    assert len(states.store._entries) > 7
    assert cache.nbytes < states.store.nbytes < 1.2 * cache.nbytes


def test_a_hit_gives_the_bits_of_a_miss_and_the_logits_of_generate(model):
    shared, status, warm = tokens(1, 70)[0].tolist(), go_on, states_of(model)
    assert logits_after(warm, [*shared, 5, 6, 7], status)[1] == 0
    for ids in ([*shared, 8, 9], shared[:45], [*shared, *shared], [*shared, 8, 9]):
        (hit, reused), (miss, none) = logits_after(warm, ids, status), logits_after(states_of(model, 0), ids, status)
        assert torch.equal(hit, miss)
        assert none == 0
        assert min(len(ids), len(shared)) - PIECE <= reused <= len(shared) + 2
        close(hit, prefill(model, torch.tensor([ids]))[1])


def test_a_chat_goes_on_from_the_end_of_its_last_message():
    states, first = states_of(tiny("ssm")), [*tokens(1, 37)[0].tolist(), MARK, 5, 6]
    states.read(first, go_on)
    assert states.read([*first, 7, 8, MARK, 9], go_on)[1] == 38


def test_the_cap_covers_all_the_memory_that_states_hold():
    model = tiny("hybrid", sliding_window=40)
    size = prefill(model, tokens(1, 3))[0].nbytes
    states = states_of(model, capacity=3 * size)
    states.read(tokens(1, 200)[0].tolist(), go_on)
    held = [part for kept in states.store._entries.values() for part in kept.fixed.snapshot.named_tensors().values()]
    buffers = {part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() for part in held}
    assert size < sum(buffers.values()) == states.store.nbytes <= 3 * size


def test_reading_ends_when_the_client_leaves_and_a_retry_goes_on_from_there():
    states, ids = states_of(tiny("ssm")), tokens(1, 250)[0].tolist()
    leaving = mock.Mock(side_effect=[None, None, ClientLeft])
    with pytest.raises(ClientLeft):
        states.read(ids, leaving)
    hit, reused = logits_after(states, ids, go_on)
    assert reused == 3 * PIECE
    assert torch.equal(hit, logits_after(states_of(states.model, 0), ids, go_on)[0])


@pytest.mark.parametrize(
    ("encoder_length", "plan", "length", "reason"),
    [
        (12, ReadingPlan(), 12, "first 12"),
        (None, ReadingPlan(), 99, "whole"),
        (12, ReadingPlan(2), 99, "more than once"),
    ],
)
def test_what_cannot_be_reused_has_a_reason(encoder_length, plan, length, reason):
    assert reason in states_of(tiny("jrt", encoder_length=encoder_length)).obstacle(plan, length)
