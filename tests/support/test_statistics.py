"""Estimates and their intervals."""

import pytest

from read_twice.support.statistics import paired_difference, proportion


def test_intervals_have_their_known_values():
    assert proportion([True] * 81 + [False] * 182) == pytest.approx((0.308, 0.2553, 0.3662), abs=1e-4)
    assert proportion([False] * 20) == pytest.approx((0, 0, 0.1611), abs=1e-4)
    first, second = [True] * 30 + [False] * 68, [True] * 10 + [False] * 20 + [True] * 5 + [False] * 63
    assert paired_difference(first, second) == pytest.approx((15 / 98, 0.0545, 0.2455), abs=1e-4)
    assert paired_difference(first, first).high > 0
