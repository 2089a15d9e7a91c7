"""95% intervals, and Markdown tables of them."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Z = 1.959964
MARKUP = re.compile(r"[\\`*\[\]<|&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word marks nothing


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def percent(self, sign: str = "") -> str:
        if math.isnan(self.low):
            return f"{round(100 * self.value):{sign}}"
        value, low, high = (f"{round(100 * number):{sign}}" for number in self)
        return f"{value} ({low} to {high})"

    def plain(self, digits: int) -> str:
        value, low, high = (f"{number:,.{digits}f}" for number in self)
        return value if math.isnan(self.low) else f"{value} ({low} to {high})"


def proportion(outcomes: Sequence[bool]) -> Estimate:
    """Wilson's interval, which stays meaningful at 0 and 1."""
    count = len(outcomes)
    share = sum(outcomes) / len(outcomes)
    centre = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return Estimate(share, max(0.0, centre - half), min(1.0, centre + half))


def paired_difference(first: Sequence[bool], second: Sequence[bool]) -> Estimate:
    """First minus second on the same questions, with Agresti and Min's interval: half a count is added to each cell."""
    pairs = list(zip(first, second, strict=True))
    wins = pairs.count((True, False))
    losses = pairs.count((False, True))
    count = len(pairs) + 2
    centre = (wins - losses) / count
    half = Z * math.sqrt(wins + losses + 1 - (wins - losses) ** 2 / count) / count
    return Estimate((wins - losses) / len(pairs), max(-1.0, centre - half), min(1.0, centre + half))


def _student(count: int) -> float:
    """The 97.5% point of Student's t for a mean of `count` values."""
    known = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)
    return known[count - 2] if count - 2 < len(known) else Z + 2.372 / (count - 1) + 3.1 / (count - 1) ** 2


def pooled_mean(groups: Iterable[Sequence[float]]) -> Estimate:
    """The mean of all values, with an interval that takes only the groups as independent. One group gives none."""
    totals = [(math.fsum(group), len(group)) for group in groups]
    count = len(totals)
    size = sum(length for _, length in totals)
    mean = math.fsum(total for total, _ in totals) / size
    if count < 2:
        return Estimate(mean, math.nan, math.nan)
    spread = math.fsum((total - mean * length) ** 2 for total, length in totals) * count / (count - 1)
    half = _student(count) * math.sqrt(spread) / size
    return Estimate(mean, mean - half, mean + half)


def escaped(text: object) -> str:
    """Markdown that shows the text as it is, on one line."""
    return MARKUP.sub(r"\\\g<0>", "".join(letter if letter.isprintable() else " " for letter in str(text)))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(escaped, line)) + " |\n" for line in lines)
