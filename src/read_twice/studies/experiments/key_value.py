"""Weak gates should leave the memorised answer sooner, and strong ones should cope with more pairs than they saw."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from read_twice.studies.experiments.experiment import Experiment, having, over_seeds
from read_twice.studies.experiments.fitting import Batch, Fitting, accuracy, generator
from read_twice.studies.experiments.pairs import Pairs, escape_step
from read_twice.studies.plots import curve, doubling, panels
from read_twice.studies.runner import Row
from read_twice.studies.small_models import new_model
from read_twice.support.statistics import table


def _last_tenth(shown: int) -> range:
    return range(max(1, shown // 10))


class Task(NamedTuple):
    pairs: Pairs
    shown: int
    fitting: Fitting


@dataclass(frozen=True)
class KeyValue(Experiment):
    """`escape` asks for any of its `shown` pairs, and `best_last` for one of the last tenth of up to that many."""

    shape: dict[str, Any]
    offsets: tuple[float, ...]
    escape: Task
    best_last: Task
    seeds: int = 5
    questions: int = 256

    @property
    def tested(self) -> list[int]:
        return [self.best_last.shown * factor for factor in (1, 2, 3, 4)]

    def runs(self, seed: int) -> list[Row]:
        grid = itertools.product(range(seed, seed + self.seeds), ("escape", "best_last"), self.offsets)
        return [{"task": task, "offset": offset, "seed": s} for s, task, offset in grid]

    def measure(self, run: Row, checkpoint: Path) -> Row:
        (pairs, most, fitting), seed = getattr(self, run["task"]), run["seed"]
        model = new_model("gated-ssm", seed, **self.shape, vocab_size=pairs.vocab_size, gate_offset=run["offset"])
        if run["task"] == "escape":
            test = pairs.draw(generator("test"), self.questions, most)
            history = fitting.run(
                model,
                lambda *args: pairs.draw(*args, most),
                seed,
                checkpoint,
                lambda: {"accuracy": accuracy(model, test)},
            )
            return {"history": history, "escape": escape_step(history)}

        def draw(rng: torch.Generator, rows: int) -> Batch:
            shown = int(torch.randint(1, most + 1, (), generator=rng))
            return pairs.draw(rng, rows, shown, _last_tenth(shown))

        fitting.run(model, draw, seed, checkpoint)
        tests = (pairs.draw(generator("test", n), self.questions, n, _last_tenth(n)) for n in self.tested)
        return {"accuracies": [accuracy(model, test) for test in tests]}

    def report(self, rows: list[Row], figure: Path) -> str:
        lines = []
        with panels(figure, 1, 3) as (a, b, c):
            for offset in self.offsets:
                runs, label = having(rows, task="escape", offset=offset), f"offset {offset:g}"
                runs.sort(key=lambda row: (row["escape"] or math.inf, -row["history"][-1]["accuracy"]))
                history = (median := runs[len(runs) // 2])["history"]
                (line,) = a.plot([p["step"] for p in history], [100 * p["accuracy"] for p in history], label=label)
                for row in runs:
                    b.plot(
                        offset,
                        row["escape"] or self.escape.fitting.steps,
                        "o" if row["escape"] else "^",
                        color=line.get_color(),
                    )
                found = having(rows, task="best_last", offset=offset)
                points = {n: over_seeds(row["accuracies"][i] for row in found) for i, n in enumerate(self.tested)}
                curve(c, label, points)
                escaped = (
                    f"{sum(row['escape'] is not None for row in runs)} of {len(runs)}",
                    median["escape"] or "never",
                )
                final = over_seeds(row["history"][-1]["accuracy"] for row in runs).percent()
                lines.append((f"{offset:g}", *escaped, final, *(points[n].percent() for n in self.tested[::3])))
            a.axhline(100 * self.escape.pairs.memorised, color="grey", linestyle=":", label="memorised")
            a.set(xlabel="step", ylabel="whole values right, %", title="The median run", ylim=(0, 102))
            b.set(xlabel="gate offset", ylabel="step", title="Escape (triangles: never)", ylim=(0, None))
            c.set(xlabel="pairs", ylabel="whole values right, %", title=f"Best last, trained on {self.best_last.shown}")
            doubling(c, self.tested)
            a.legend()
        tested = (f"Best last, {n} pairs, %" for n in self.tested[::3])
        return table(["Gate offset", "Escaped", "Median step", "Final accuracy, %", *tested], lines)


# Mamba-2's usual time steps write so little to the state that a model this small does not learn to use it in minutes.
SMALL_SSM = {
    "hidden_size": 48, "num_hidden_layers": 2, "head_dim": 16, "state_size": 32, "initializer_range": 0.15,
    "time_step_min": 0.3, "time_step_max": 1.0,
}  # fmt: skip
PRESETS = {
    "paper": KeyValue(
        shape={"hidden_size": 768, "num_hidden_layers": 24},
        offsets=(-10, -8, -6, -4, -2, 0),
        escape=Task(Pairs(10_000, 8, 8, 256), 512, Fitting(100_000, 8, 3e-4, probes=200)),
        best_last=Task(Pairs(10_000, 8, 8, 256), 512, Fitting(100_000, 8, 3e-4)),
    ),
    "small": KeyValue(
        shape=SMALL_SSM,
        offsets=(-6, -4, -2),
        escape=Task(Pairs(4, 1, 8, 8), 2, Fitting(1200, 32, 1e-2, muon=True, probes=40)),
        best_last=Task(Pairs(16, 2, 8, 8, flips=7 / 8), 4, Fitting(400, 24, 1e-2, muon=True)),
    ),
}
