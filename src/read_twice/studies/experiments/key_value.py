"""Weak gates should leave the memorised answer sooner, and strong ones should cope with more pairs than they saw.

Retrieval of a many-token value by its key, where weights can learn the usual value but not this prompt's.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from read_twice.studies.experiments.experiment import Experiment, having, over_seeds
from read_twice.studies.experiments.fitting import Batch, Fitting, accuracy, generator
from read_twice.studies.plots import curve, doubling, panels
from read_twice.studies.runner import Row
from read_twice.studies.small_models import new_model
from read_twice.support.statistics import table

ESCAPED = 0.95  # the share of whole values that a model must get right


@dataclass(frozen=True)
class Pairs:
    """A fixed table. Wherever a value is shown, each of its tokens becomes another with probability `flips`.

    Keys and values have `symbols` tokens each of their own, and the last id marks the question.
    """

    count: int
    key_length: int
    value_length: int
    symbols: int
    flips: float = 0.1

    @property
    def vocab_size(self) -> int:
        return 2 * self.symbols + 1

    @property
    def memorised(self) -> float:
        """The accuracy of answering from the table."""
        return (1 - self.flips) ** self.value_length

    @cached_property
    def table(self) -> tuple[Tensor, Tensor]:
        rng = generator("pairs")
        keys = dict[tuple[int, ...], None]()
        assert self.count <= self.symbols**self.key_length
        while len(keys) < self.count:
            keys[tuple(torch.randint(self.symbols, (self.key_length,), generator=rng).tolist())] = None
        values = torch.randint(self.symbols, (self.count, self.value_length), generator=rng)
        return torch.tensor(list(keys)) + self.symbols, values

    def draw(self, rng: torch.Generator, rows: int, shown: int, back: range | None = None) -> Batch:
        """`back` holds the numbers of pairs that may follow the one asked for; by default, any."""
        chosen = torch.rand(rows, self.count, generator=rng).topk(shown).indices
        keys, values = (part[chosen] for part in self.table)
        shifts = torch.randint(1, self.symbols, values.shape, generator=rng)
        values = (values + shifts * (torch.rand(values.shape, generator=rng) < self.flips)) % self.symbols
        back = back or range(shown)
        asked = torch.arange(rows), shown - 1 - torch.randint(back.start, back.stop, (rows,), generator=rng)
        mark = torch.full((rows, 1), 2 * self.symbols)
        return Batch.of(torch.cat([torch.cat([keys, values], 2).flatten(1), mark, keys[asked]], 1), values[asked])


def escape_step(history: list[Row]) -> int | None:
    return next((point["step"] for point in history if point["accuracy"] > ESCAPED), None)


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
        pairs, most, fitting = getattr(self, run["task"])
        seed = run["seed"]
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
                runs = having(rows, task="escape", offset=offset)
                label = f"offset {offset:g}"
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
