"""Figures of curves with their intervals."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from read_twice.support.dependencies import needs
from read_twice.support.files import staged
from read_twice.support.statistics import Estimate


@contextmanager
def panels(path: Path, rows: int, columns: int, height: float = 3.4) -> Iterator[list[Any]]:
    """Yields the axes, then saves the figure as a PNG. `height` is a row's, in inches."""
    figure = needs("matplotlib.figure").Figure(figsize=(4.4 * columns, height * rows), layout="constrained")
    yield list(figure.subplots(rows, columns, squeeze=False).flat)
    with staged(path) as draft:
        figure.savefig(draft, dpi=90)


def curve(axes: Any, label: str, points: Mapping[Any, Estimate]) -> None:
    """Shares, drawn as percentages with a band for their intervals."""
    if points:
        values, lows, highs = ([100 * part for part in parts] for parts in zip(*points.values(), strict=True))
        (line,) = axes.plot(list(points), values, "o-", label=label.replace("$", r"\$"), markersize=4)
        axes.fill_between(list(points), lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)


def doubling(axes: Any, ticks: list[int]) -> None:
    """A logarithmic x axis with plain numbers."""
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.minorticks_off()
