"""Does a gate that starts weak and is then tightened give both an early escape and extrapolation?"""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from read_twice.modeling_gated_ssm.gates import recorded_scales, set_scales
from read_twice.studies.experiments.experiment import Experiment, having, over_seeds
from read_twice.studies.experiments.fitting import Fitting, accuracy, generator
from read_twice.studies.experiments.key_value import SMALL_SSM, Pairs, escape_step
from read_twice.studies.plots import curve, doubling, panels
from read_twice.studies.runner import Row
from read_twice.studies.small_models import new_model
from read_twice.support.statistics import table

SCHEDULES = ("weak", "strong", "tightened")
ORDERS = ("best_last", "shuffled")
TIGHTENING = (0.4, 0.8)  # of the steps


@dataclass(frozen=True)
class GateSchedule(Experiment):
    """Trains on `shown` pairs, asking for any or for one of the last `near`. Tests every distance in every pool.

    `weak` and `strong` are decay scales, and a distance counts the pairs after the one asked for.
    """

    pairs: Pairs
    shape: dict[str, Any]
    weak: float
    strong: float
    shown: int
    near: int
    pools: tuple[int, ...]
    distances: tuple[int, ...]
    fitting: Fitting
    seeds: int
    questions: int = 256

    def scale(self, schedule: str, progress: float) -> float:
        start, end = TIGHTENING
        share = {"weak": 0, "strong": 1}.get(schedule, min(1.0, max(0.0, (progress - start) / (end - start))))
        return self.weak * (self.strong / self.weak) ** share

    def runs(self, seed: int) -> list[Row]:
        grid = itertools.product(range(seed, seed + self.seeds), ORDERS, SCHEDULES)
        return [{"order": order, "schedule": schedule, "seed": s} for s, order, schedule in grid]

    def measure(self, run: Row, checkpoint: Path) -> Row:
        pairs = self.pairs
        back = range(self.near if run["order"] == "best_last" else self.shown)
        model = new_model("gated-ssm", run["seed"], **self.shape, vocab_size=pairs.vocab_size)
        test = pairs.draw(generator("test"), self.questions, self.shown, back)
        ones = recorded_scales(model.config)
        history = self.fitting.run(
            model,
            lambda rng, rows: pairs.draw(rng, rows, self.shown, back),
            run["seed"],
            checkpoint,
            lambda: {"accuracy": accuracy(model, test)},
            lambda progress: set_scales(model.model, torch.full_like(ones, self.scale(run["schedule"], progress))),
        )
        grid = [
            {"pool": n, "distance": d}
            | {"accuracy": accuracy(model, pairs.draw(generator("test", n, d), self.questions, n, range(d, d + 1)))}
            for n, d in itertools.product(self.pools, self.distances)
            if d < n
        ]
        return {"history": history, "escape": escape_step(history), "grid": grid}

    def report(self, rows: list[Row], figure: Path) -> str:
        lines = []
        largest = max(self.pools)
        nearest = min(self.distances)
        with panels(figure, len(ORDERS), 3) as plots:
            for index, order in enumerate(ORDERS):
                a, b, c = plots[3 * index : 3 * index + 3]
                for schedule in SCHEDULES:
                    runs = having(rows, order=order, schedule=schedule)
                    points, grid = ([point for row in runs for point in row[key]] for key in ("history", "grid"))
                    steps = [point["step"] for point in runs[0]["history"]]
                    by_step = {step: _mean(points, step=step) for step in steps}
                    by_pool = {n: _mean(grid, pool=n, distance=nearest) for n in self.pools}
                    by_distance = {d: _mean(grid, pool=largest, distance=d) for d in self.distances}
                    for axes, found in ((a, by_step), (b, by_pool), (c, by_distance)):
                        curve(axes, schedule, found)
                    escapes = ", ".join(str(row["escape"] or "never") for row in runs)
                    ends = by_step[steps[-1]], by_pool[largest], by_distance[max(self.distances)]
                    lines.append((order, schedule, escapes, *(estimate.percent() for estimate in ends)))
                a.set(xlabel="step", ylabel="whole values right, %", title=f"Trained {order.replace('_', ' ')}")
                b.set(xlabel="pairs", title=f"With {nearest} pairs after the target")
                c.set(xlabel="pairs after the target", title=f"Among {largest} pairs")
                doubling(b, list(self.pools))
            for axes in plots:
                axes.axhline(100 * self.pairs.memorised, color="grey", linestyle=":")
                axes.set_ylim(0, 102)
            plots[0].legend()
        far = (f"{largest} pairs, {d} after the target, %" for d in (nearest, max(self.distances)))
        return table(["Order", "Gate", "Escape steps", "As trained, %", *far], lines)


def _mean(points: list[Row], **fields: int) -> Any:
    return over_seeds(point["accuracy"] for point in having(points, **fields))


PRESETS = {
    "paper": GateSchedule(
        Pairs(10_000, 8, 8, 256), {"hidden_size": 768, "num_hidden_layers": 24}, 1e-3, 1.0, 128, 12,
        (128, 256, 512, 2048), (0, 4, 11, 32, 127), Fitting(100_000, 32, 3e-4, probes=200), 5,
    ),
    "small": GateSchedule(
        Pairs(24, 1, 1, 24, 0.3), SMALL_SSM, 0.003, 0.1, 6, 2, (6, 12, 24), (0, 1, 3, 5),
        Fitting(900, 48, 1e-2, muon=True, probes=30), 3,
    ),
    "hard": GateSchedule(
        Pairs(144, 1, 1, 144, 0.3), SMALL_SSM, 0.003, 0.1, 6, 2, (6, 36, 144), (0, 1, 3, 5),
        Fitting(900, 48, 1e-2, muon=True, probes=30), 3,
    ),
}  # fmt: skip
