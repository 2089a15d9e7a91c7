"""The task's generator."""

import pytest
import torch

from read_twice.studies.experiments.fitting import generator
from read_twice.studies.experiments.key_value import Pairs


def test_the_table_alone_answers_43_percent_of_the_pairs():
    pairs = Pairs(30, 2, 8, 8)
    ids, answers = pairs.draw(generator(), 4000, 5, range(1, 3))
    shown, asked = ids[:, :50].unflatten(1, (5, 10)), ids[:, 51:53]
    found = (shown[..., :2] == asked[:, None]).all(-1)
    assert torch.equal(shown[found][:, 2:], answers)
    assert found.any(0).tolist() == [False, False, True, True, False]
    keys, values = pairs.table
    usual = values[(keys == asked[:, None]).all(-1).nonzero()[:, 1]]
    assert (usual == answers).all(1).float().mean() == pytest.approx(0.43, abs=0.02) == pairs.memorised
