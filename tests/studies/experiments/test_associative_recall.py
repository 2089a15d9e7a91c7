"""The task's generator, its score, and its models' states."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from read_twice.studies.experiments.associative_recall import PRESETS, Task, recalled
from read_twice.studies.experiments.bottleneck import state_bytes
from read_twice.studies.experiments.fitting import _logits, generator

TASK = Task(keys=10, values=6)


@pytest.mark.parametrize("are_queries_first", [False, True])
def test_the_answers_are_the_values_of_the_queried_keys(are_queries_first):
    ids, answers = TASK.draw(generator(), 30, (5, 2), are_queries_first, repeats=2)
    for row, wanted in zip(ids.tolist(), answers.tolist(), strict=True):
        prompt, again, asking = row[:12], row[12:24], row[24:]
        queries, pairs = (prompt[:2], prompt[2:]) if are_queries_first else (prompt[10:], prompt[:10])
        values = dict(zip(pairs[::2], pairs[1::2], strict=True))
        first, second = (query - 10 for query in queries)
        assert prompt == again
        assert len(values) == 5
        assert first != second
        assert all(key < 10 and 20 <= value < 26 for key, value in values.items())
        assert asking == [26, first, values[first], second]
        assert wanted == [values[first], -100, values[second]]


def test_each_query_scores_by_itself():
    batch = TASK.draw(generator(), 4, (5, 2), False)
    said = batch.answers.clamp(min=0)
    said[:3, 0] = 0

    def model(ids, **options):
        return SimpleNamespace(logits=F.one_hot(said, TASK.vocab_size).float())

    model.config, model.device = None, "cpu"
    assert recalled(model, batch) == 5 / 8


def new_model(name, head, features):
    return PRESETS["small"].new_model({"model": name, "head": head, "features": features, "seed": 0})


@torch.no_grad()
def test_the_encoder_cannot_see_an_answer():
    model, (ids, _) = new_model("jrt", 8, 2), PRESETS["small"].task.draw(generator(), 2, (4, 2), False)
    changed = ids.clone()
    changed[:, -2] += 1  # the first query's value
    before, after = _logits(model, ids, 3), _logits(model, changed, 3)
    assert torch.equal(before[:, 0], after[:, 0])
    assert not torch.equal(before[:, 1], after[:, 1])


def test_a_state_is_counted_whole():
    conv = 2 * 48
    linear = 2 * 6 * (8 + 1)  # heads, features, and each one's sums and norm
    assert state_bytes(new_model("based", 8, 2)) == state_bytes(new_model("jrt", 8, 2)) == 4 * (2 * linear + conv)
    keys_and_values = 2 * 139 * 2 * 8  # of every token but the last, in the longest test
    assert state_bytes(new_model("attention", 8, 0)) == 4 * (2 * keys_and_values + conv)
    assert state_bytes(new_model("gated-ssm", 16, 4)) == 4 * 2 * (48 * 4 + 3 * (48 + 2 * 4))
