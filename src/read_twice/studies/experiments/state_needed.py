"""The state from which a model reaches an accuracy, and how that compares with another model's."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from read_twice.support.statistics import Estimate, pooled_mean

Curve = Mapping[int, float]  # one seed's accuracy, by the bytes of state


class Needed(NamedTuple):
    """`logs` has each seed's logarithm of the bytes. `is_bound` says that a seed's smallest state was enough."""

    logs: list[float]
    is_bound: bool

    def bytes(self) -> str:
        return ("at most " if self.is_bound else "") + _geometric_mean(self.logs).plain(0)

    def times_less_than(self, other: "Needed") -> str:
        if self.is_bound and other.is_bound:
            return "unknown"
        ratio = _geometric_mean([theirs - ours for ours, theirs in zip(self.logs, other.logs, strict=True)])
        return ("at least " if self.is_bound else "at most " if other.is_bound else "") + ratio.plain(1)


def state_needed(curves: Sequence[Curve], accuracy: float) -> Needed | None:
    """None unless every seed reaches it."""
    if any(max(curve.values()) < accuracy for curve in curves):
        return None
    is_bound = any(curve[min(curve)] >= accuracy for curve in curves)
    return Needed([_first_crossing(curve, accuracy) for curve in curves], is_bound)


def _first_crossing(curve: Curve, accuracy: float) -> float:
    """Between two measured states, accuracy is taken as linear in the logarithm of the size."""
    points = [(math.log(size), share) for size, share in sorted(curve.items())]
    if points[0][1] >= accuracy:
        return points[0][0]
    (left, below), (right, above) = next(pair for pair in itertools.pairwise(points) if pair[1][1] >= accuracy)
    return left + (right - left) * (accuracy - below) / (above - below)


def _geometric_mean(logs: list[float]) -> Estimate:
    return Estimate(*map(math.exp, pooled_mean([value] for value in logs)))
