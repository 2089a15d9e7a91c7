"""Recall a few values from many pairs. A model that knows the queries in time needs to store only their pairs.

The state from which a model reaches an accuracy, and how that compares with another model's.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from read_twice.runtime.labels import IGNORE
from read_twice.studies.experiments import bottleneck
from read_twice.studies.experiments.bottleneck import BASED, JRT, TWICE, alternating_model, untied_model
from read_twice.studies.experiments.curriculum import Curriculum, Size
from read_twice.studies.experiments.experiment import Experiment, having, over_seeds
from read_twice.studies.experiments.fitting import Batch, Fitting, best_tokens, generator
from read_twice.studies.plots import curve, panels
from read_twice.studies.runner import Row
from read_twice.support.statistics import Estimate, pooled_mean, table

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


GATED_SSM = "gated-ssm"
ATTENTION = "attention"
NAMES = bottleneck.NAMES | {GATED_SSM: "GatedSSM", ATTENTION: "Attention"}
ORDERS = ("after", "before")  # where the queries stand
DEPTH = 3


@dataclass(frozen=True)
class Task:
    """The ids are the keys, one query for each key, the values, and a mark."""

    keys: int
    values: int

    @property
    def vocab_size(self) -> int:
        return 2 * self.keys + self.values + 1

    def draw(self, rng: torch.Generator, rows: int, size: Size, are_queries_first: bool, repeats: int = 1) -> Batch:
        """The pairs and the queries, `repeats` times. After the mark, each queried key is followed by its value."""
        pair_count, query_count = size
        keys = torch.rand(rows, self.keys, generator=rng).topk(pair_count).indices  # (rows, pairs)
        values = torch.randint(self.values, keys.shape, generator=rng) + 2 * self.keys
        asked = torch.rand(keys.shape, generator=rng).topk(query_count).indices  # (rows, queries)
        asked_keys = keys.gather(1, asked)
        asked_values = values.gather(1, asked)

        pairs = _interleaved(keys, values)
        queries = asked_keys + self.keys
        prompt = [queries, pairs] if are_queries_first else [pairs, queries]
        mark = torch.full((rows, 1), self.vocab_size - 1)
        ids = torch.cat([*prompt * repeats, mark, _interleaved(asked_keys, asked_values)], dim=1)
        answers = _interleaved(asked_values, torch.full_like(asked_values, IGNORE))  # nothing is wanted after a value
        return Batch(ids[:, :-1], answers[:, :-1])


def _interleaved(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.stack([first, second], dim=2).flatten(1)


def recalled(model: PreTrainedModel, batch: Batch) -> float:
    """The share of queries that get their value."""
    is_right = best_tokens(model, batch.ids, batch.answers.shape[1]) == batch.answers
    return is_right[batch.answers != IGNORE].float().mean().item()


def _seed_curves(rows: list[Row], order: str, test: int) -> list[Curve]:
    seeds = sorted({row["seed"] for row in rows})
    return [{row["bytes"]: row[order][test] for row in having(rows, seed=seed)} for seed in seeds]


def _mean_curve(curves: list[Curve]) -> dict[int, Estimate]:
    return {size: over_seeds(curve[size] for curve in curves) for size in sorted(curves[0])}


@dataclass(frozen=True)
class AssociativeRecall(Experiment):
    """A shape is the heads' width with the feature size, or GatedSSM's state size. Attention has no such size.

    Each model learns both orders, and is tested on `pairs` with each number of `queries`. States are compared where
    they reach the accuracy `level`.
    """

    task: Task
    width: int
    shapes: dict[str, tuple[Size, ...]]
    curriculum: Curriculum
    pairs: int
    queries: tuple[int, ...]
    level: float = 0.8
    seeds: int = 3
    questions: int = 1000

    def runs(self, seed: int) -> list[Row]:
        models = [(model, shape) for model, shapes in self.shapes.items() for shape in shapes]
        grid = itertools.product(range(seed, seed + self.seeds), models)
        return [{"model": model, "head": head, "features": f, "seed": s} for s, (model, (head, f)) in grid]

    def new_model(self, run: Row) -> Any:
        seed = run["seed"]
        vocab_size = self.task.vocab_size
        if run["model"] == GATED_SSM:
            return untied_model(
                "gated-ssm", seed, self.width, vocab_size=vocab_size, num_hidden_layers=2, expand=1,
                head_dim=run["head"], state_size=run["features"], time_step_min=0.3, time_step_max=1.0, gate_offset=-6,
            )  # fmt: skip
        if run["model"] == ATTENTION:
            longest = self.task.draw(generator(), 1, (self.pairs, max(self.queries)), False).ids.shape[1]
            return alternating_model(
                seed, self.width, DEPTH, "sliding_attention", vocab_size=vocab_size, head_dim=run["head"],
                sliding_window=longest, partial_rotary_factor=0,
            )  # fmt: skip
        return alternating_model(
            seed, self.width, DEPTH, vocab_size=vocab_size, linear_head_dim=run["head"], feature_dim=run["features"],
            use_encoder=run["model"] == JRT,
        )  # fmt: skip

    def measure(self, run: Row, checkpoint: Path) -> Row:
        model = self.new_model(run)

        def draw(rng: torch.Generator, rows: int, size: Size, are_queries_first: bool) -> Batch:
            return self.task.draw(rng, rows, size, are_queries_first, bottleneck.readings(run["model"]))

        def score(order: str, queries: int) -> float:
            test = draw(generator("test", queries), self.questions, (self.pairs, queries), order == "before")
            return recalled(model, test)

        self.curriculum.run(model, draw, run["seed"], checkpoint)
        scores = {order: [score(order, queries) for queries in self.queries] for order in ORDERS}
        return {"bytes": bottleneck.state_bytes(model)} | scores

    def report(self, rows: list[Row], figure: Path) -> str:
        accuracies = []
        states = []
        tests = itertools.product(ORDERS, enumerate(self.queries))
        with panels(figure, len(ORDERS), len(self.queries)) as axes:
            for panel, (order, (test, queries)) in zip(axes, tests, strict=True):
                setting = f"{queries} {order}"
                curves = {model: _seed_curves(having(rows, model=model), order, test) for model in self.shapes}
                for model, seeds in curves.items():
                    curve(panel, NAMES[model], points := _mean_curve(seeds))
                    accuracies += [(setting, NAMES[model], f"{size:,}", p.percent()) for size, p in points.items()]
                states += [(setting, *line) for line in self._compared(curves)]
                panel.axhline(100 * self.level, color="grey", linestyle=":", linewidth=0.8)
                title = f"{queries} {'query' if queries == 1 else 'queries'} {order} {self.pairs} pairs"
                panel.set(xscale="log", xlabel="state, bytes", ylabel="accuracy, %", ylim=(0, 102), title=title)
            axes[0].legend()
        needed = table(["Queries", "Model", f"Bytes for {self.level:.0%}", "Based needs, times as much"], states)
        return needed + "\n" + table(["Queries", "Model", "State, bytes", "Accuracy, %"], accuracies)

    def _compared(self, curves: dict[str, list[Curve]]) -> list[tuple[str, str, str]]:
        """For each recurrent model, the state that it needs and its ratio to Based's."""
        needs = {model: state_needed(seeds, self.level) for model, seeds in curves.items() if model != ATTENTION}
        lines = []
        based = needs[BASED]
        for model, needed in needs.items():
            ratio = needed.times_less_than(based) if needed and based and model != BASED else ""
            lines.append((NAMES[model], needed.bytes() if needed else "not reached", ratio))
        return lines


# Storing every pair takes many features, while choosing among them takes wide heads. Each model has what suits it.
CHOOSING = ((4, 1), (8, 2), (16, 2), (24, 3), (8, 12))
PRESETS = {
    "small": AssociativeRecall(
        task=Task(keys=64, values=16),
        width=48,
        shapes={
            BASED: ((4, 1), (8, 2), (4, 6), (4, 9), (8, 12)),
            TWICE: CHOOSING,
            JRT: CHOOSING,
            GATED_SSM: ((16, 4), (16, 16), (16, 32), (16, 64)),
            ATTENTION: ((8, 0),),
        },
        curriculum=Curriculum(
            Fitting(3500, 64, 1e-2, muon=True),
            sizes=((2, 1), (4, 1), (8, 1), (8, 2), (16, 2), (32, 1), (32, 4), (64, 1), (64, 4)),
            opening=0.6,
            items=430,
        ),
        pairs=64,
        queries=(1, 2, 4),
    ),
}
