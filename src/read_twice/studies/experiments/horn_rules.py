"""Does a model take a rule's name from its weights or from its prompt, and how many rules can it read past?"""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import PreTrainedModel

from read_twice.gates.memory import memory_lengths
from read_twice.studies.experiments.experiment import Experiment, having
from read_twice.studies.experiments.fitting import Batch, Fitting, best_tokens
from read_twice.studies.experiments.horn_world import BASE, Problem, World
from read_twice.studies.experiments.key_value import SMALL_SSM
from read_twice.studies.plots import doubling, panels
from read_twice.studies.runner import Row
from read_twice.studies.small_models import new_model
from read_twice.support.statistics import table

RENAMED, TRAINED, NEAR = 0.1, 8, 3  # share of rules in the probes; most rules, and the useful one's place, otherwise
TESTED, BETAS = (8, 16, 32, 64, 128), (0, 1)


@dataclass(frozen=True)
class HornRules(Experiment):
    """Two tasks: `probes` has pools of up to `shown` with mostly fixed names, and `length` renames every rule."""

    world: World
    shapes: dict[str, dict[str, Any]]
    offsets: tuple[float, ...]
    shown: int
    probes: Fitting
    length: Fitting
    questions: int = 256

    def runs(self, seed: int) -> list[Row]:
        grid = itertools.product((*self.offsets, None), ("probes", "length"))  # no offset: the Transformer
        return [{"task": task, "offset": offset, "seed": seed} for offset, task in grid]

    def _score(self, model: PreTrainedModel, problems: list[Problem]) -> float:
        digits, names = self.world.digits, torch.zeros(len(problems), dtype=torch.long)
        ids = self.world.batch(problems).ids
        ids = ids[:, : ids.shape[1] + 1 - digits]
        for _ in range(digits):
            ids = torch.cat([ids, best_tokens(model, ids, 1)], dim=1)
            names = names * BASE + ids[:, -1]
        is_name = (ids[:, -digits:] < BASE).all(1).tolist()
        answers = zip(problems, names.tolist(), is_name, strict=True)
        return fmean(is_whole and self.world.is_right(problem, name) for problem, name, is_whole in answers)

    def measure(self, run: Row, checkpoint: Path) -> Row:
        world, is_probed, offset, tests = self.world, run["task"] == "probes", run["offset"], random.Random("test")
        architecture, gate = ("transformer", {}) if offset is None else ("gated-ssm", {"gate_offset": offset})
        model = new_model(architecture, run["seed"], **self.shapes[architecture], **gate, vocab_size=world.vocab_size)
        most, renamed, near = (self.shown, RENAMED, None) if is_probed else (TRAINED, 1.0, NEAR)

        def draw(source: torch.Generator, rows: int) -> Batch:
            rng = random.Random(source.initial_seed())
            shown = rng.randint(1, most)
            return world.batch([world.problem(rng, shown, renamed, near, turn=row % 2) for row in range(rows)])

        def problems(shown: int, oracle: str = "kept") -> list[Problem]:
            return [world.problem(tests, shown, renamed, near, oracle) for _ in range(self.questions)]

        if is_probed:
            asked = {oracle: problems(most, oracle) for oracle in ("absent", "renamed")}
            history = self.probes.run(
                model, draw, run["seed"], checkpoint, lambda: {k: self._score(model, v) for k, v in asked.items()}
            )
            return {"history": history}
        sample = world.batch(problems(most)).ids

        def memory() -> float | None:
            return None if offset is None else float(memory_lengths(model, sample).quantile(0.5))

        row: Row = {"memory_before": memory()}
        self.length.run(model, draw, run["seed"], checkpoint)
        row |= {"memory_after": memory(), "accuracies": [self._score(model, problems(n)) for n in TESTED]}
        for beta in BETAS:
            pools = [[world.retrieved(tests, n, beta) for _ in range(self.questions)] for n in TESTED]
            row[f"beta_{beta}"] = [self._score(model, pool) for pool in pools]
            row[f"recall_{beta}"] = [fmean(any(world.is_right(p, n) for n in p.pool) for p in pool) for pool in pools]
        return row

    def report(self, rows: list[Row], figure: Path) -> str:
        lines = []
        with panels(figure, 2, 3) as (absent, renamed, length, *imperfect, memory):
            for offset in (*self.offsets, None):
                (probed,), (row,) = (having(rows, task=task, offset=offset) for task in ("probes", "length"))
                label, history = "Transformer" if offset is None else f"offset {offset:g}", probed["history"]
                for axes, key in ((absent, "absent"), (renamed, "renamed")):
                    axes.plot(
                        [point["step"] for point in history], [100 * point[key] for point in history], label=label
                    )
                for axes, key in zip((length, *imperfect), ("accuracies", *(f"beta_{b}" for b in BETAS)), strict=True):
                    axes.plot(TESTED, [100 * share for share in row[key]], "o-")
                lengths = [row[f"memory_{when}"] for when in ("before", "after")]
                if offset is not None:
                    memory.loglog(*lengths, "o")
                shares = history[-1]["absent"], history[-1]["renamed"], row["accuracies"][0], row["accuracies"][-1]
                lines.append((label, *(f"{100 * x:.0f}" for x in shares), *(f"{x:,.1f}" if x else "" for x in lengths)))
            for axes, title in ((absent, "No oracle"), (renamed, "Oracle under a random name")):
                axes.set(xlabel="step", ylabel="first turns right, %", title=title, ylim=(0, 102))
            for axes, beta in zip(imperfect, BETAS, strict=True):
                axes.plot(TESTED, [100 * x for x in row[f"recall_{beta}"]], "--", color="grey")
                axes.set_title(f"Retrieved at beta {beta} (dashed: recall)")
            length.set_title(f"Trained on up to {TRAINED} rules")
            for axes in (length, *imperfect):
                axes.set(xlabel="rules", ylabel="first turns right, %", ylim=(0, 102))
                doubling(axes, list(TESTED))
            memory.set(xlabel="before training", ylabel="after", title="Median memory length, tokens")
            renamed.legend()
        shown = ["No oracle, %", "Random name, %", *(f"{n} rules, %" for n in TESTED[::4])]
        return table(["Model", *shown, "Memory length before", "After"], lines)


def _transformer(width: int, layers: int, heads: int, inner: int) -> dict[str, Any]:
    return {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads, "intermediate_size": inner}


PRESETS = {
    "paper": HornRules(
        World(128, 4, 3),
        {
            "gated-ssm": {"hidden_size": 2048, "num_hidden_layers": 4, "head_dim": 256, "state_size": 256},
            "transformer": _transformer(2048, 4, 16, 1536),
        },
        (-8, -4, -2, 0, 1, 2, 4),
        32,
        probes=Fitting(200_000, 128, 1e-3, muon=True, probes=100),
        length=Fitting(200_000, 128, 1e-3, muon=True),
        questions=1000,
    ),
    "small": HornRules(
        World(20, 4, 2),
        {"gated-ssm": SMALL_SSM, "transformer": _transformer(48, 2, 4, 48) | {"initializer_range": 0.1}},
        (-8, -5, -3, -1),
        6,
        probes=Fitting(1500, 48, 1e-2, muon=True),
        length=Fitting(1500, 48, 1e-2, muon=True),
    ),
}
