"""Set disjointness where the long set overflows the state, and the convolutions cannot see a set from the answer."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import torch

from read_twice.studies.experiments.bottleneck import JRT, NAMES, alternating_model, readings, state_bytes
from read_twice.studies.experiments.curriculum import Curriculum, Size
from read_twice.studies.experiments.experiment import Experiment, having, over_seeds
from read_twice.studies.experiments.fitting import Batch, Fitting, accuracy, generator
from read_twice.studies.experiments.set_disjointness import RESERVED, draw_sets
from read_twice.studies.plots import curve, doubling, panels
from read_twice.studies.runner import Row
from read_twice.support.statistics import Estimate, pooled_mean, table

DEPTH = 5
FILLERS = 4  # after each set. With the mark that follows, they outreach both convolutions, which see two tokens back


def _by_state(rows: list[Row], model: str) -> dict[int, list[Row]]:
    own = having(rows, model=model)
    return {size: having(own, bytes=size) for size in sorted({row["bytes"] for row in own})}


def _gap(seeds: list[Row], test: int) -> Estimate:
    return pooled_mean([row["short_first"][test] - row["long_first"][test]] for row in seeds)


@dataclass(frozen=True)
class SetOrder(Experiment):
    """`shapes` are widths with feature sizes. Set sizes are short, then long. Every seed is reported."""

    tokens: int
    shapes: tuple[Size, ...]
    curriculum: Curriculum
    tested: tuple[Size, ...]
    seeds: int = 3
    questions: int = 1000

    def runs(self, seed: int) -> list[Row]:
        grid = itertools.product(range(seed, seed + self.seeds), self.shapes, NAMES)
        return [{"model": model, "width": w, "features": f, "seed": s} for s, (w, f), model in grid]

    def measure(self, run: Row, checkpoint: Path) -> Row:
        vocab_size = RESERVED + self.tokens
        fields = {"vocab_size": vocab_size, "feature_dim": run["features"], "use_encoder": run["model"] == JRT}
        model = alternating_model(run["seed"], run["width"], DEPTH, **fields)

        def draw(rng: torch.Generator, rows: int, size: Size, is_long_first: bool) -> Batch:
            first, second = size[::-1] if is_long_first else size
            return draw_sets(rng, rows, vocab_size, first, second, readings(run["model"]), FILLERS)

        def scores(is_long_first: bool) -> list[float]:
            tests = (draw(generator("test", size), self.questions, size, is_long_first) for size in self.tested)
            return [accuracy(model, test) for test in tests]

        self.curriculum.run(model, draw, run["seed"], checkpoint)
        return {"bytes": state_bytes(model), "short_first": scores(False), "long_first": scores(True)}

    def report(self, rows: list[Row], figure: Path) -> str:
        lines = []
        with panels(figure, len(self.tested), 3) as axes:
            for test, (short, long) in enumerate(self.tested):
                short_axes, long_axes, gap_axes = axes[3 * test : 3 * test + 3]
                for model, name in NAMES.items():
                    states = _by_state(rows, model)
                    short_first, long_first = (
                        {size: over_seeds(row[order][test] for row in seeds) for size, seeds in states.items()}
                        for order in ("short_first", "long_first")
                    )
                    gaps = {size: _gap(seeds, test) for size, seeds in states.items()}
                    curve(short_axes, name, short_first)
                    curve(long_axes, name, long_first)
                    curve(gap_axes, name, gaps)
                    for size, gap in gaps.items():
                        scores = short_first[size].percent(), long_first[size].percent(), gap.percent("+")
                        lines.append((f"{short} and {long}", name, f"{size:,}", *scores))
                short_axes.set(title=f"{short} tokens, then {long}", ylabel="accuracy, %", ylim=(0, 102))
                long_axes.set(title=f"{long} tokens, then {short}", ylabel="accuracy, %", ylim=(0, 102))
                gap_axes.set(title="The order gap", ylabel="points")
                gap_axes.axhline(0, color="grey", linewidth=0.5)
            for panel in axes:
                doubling(panel, sorted({row["bytes"] for row in rows}))
                panel.set(xlabel="state, bytes")
            axes[0].legend()
        return table(["Sets", "Model", "State, bytes", "Short set first, %", "Long set first, %", "Gap"], lines)


PRESETS = {
    "hard": SetOrder(
        tokens=128,
        shapes=((32, 2), (48, 3), (64, 6)),
        curriculum=Curriculum(
            Fitting(4000, 64, 1e-2, muon=True),
            sizes=((1, 4), (2, 8), (4, 8), (4, 16), (4, 32), (4, 64)),
            opening=0.3,
            items=760,
        ),
        tested=((4, 16), (4, 64)),
    ),
}
