"""Does a model take a rule's name from its weights or from its prompt, and how many rules can it read past?

Named rules `a -> b` between three sets of propositions, and prompts that ask for a rule towards a goal.
"""

import itertools
import math
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from read_twice.modeling_gated_ssm.memory import memory_lengths
from read_twice.studies.experiments.experiment import Experiment, having
from read_twice.studies.experiments.fitting import Batch, Fitting, best_tokens
from read_twice.studies.experiments.key_value import SMALL_SSM
from read_twice.studies.plots import doubling, panels
from read_twice.studies.runner import Row
from read_twice.studies.small_models import new_model
from read_twice.support.statistics import table

BASE = 16  # of a name's digits, which are the first ids; the next id marks the question
USEFUL, SAME_START = 8.0, 4.0  # relevance to an imperfect retriever


class Problem(NamedTuple):
    """`pool` maps each name that is shown to its rule's number. `answer` is the name of a useful one, or its own."""

    state: int
    goal: int
    pool: dict[int, int]
    answer: int


@dataclass(frozen=True)
class World:
    """Each proposition of the first two sets leads to `degree` of the next. A rule's own name is its number."""

    size: int
    degree: int
    digits: int

    @property
    def vocab_size(self) -> int:
        return BASE + 1 + 3 * self.size

    @cached_property
    def rules(self) -> list[tuple[int, int]]:
        rng = random.Random("rules")
        size = self.size
        ends = ((a, rng.sample(range(size), self.degree)) for a in range(2 * size))
        rules = [(a, (a // size + 1) * size + b) for a, chosen in ends for b in chosen]
        return rng.sample(rules, len(rules))

    @cached_property
    def leaving(self) -> list[list[int]]:
        return [[number for number, (a, _) in enumerate(self.rules) if a == state] for state in range(3 * self.size)]

    def useful(self, state: int, goal: int) -> list[int]:
        """The rules from `state` after which the goal is reached, or can still be."""
        ends = ((number, self.rules[number][1]) for number in self.leaving[state])
        return [number for number, end in ends if end == goal or self.useful(end, goal)]

    def _question(self, rng: random.Random, turn: int) -> tuple[int, int]:
        path = [rng.randrange(self.size)]
        for _ in range(2):
            path.append(self.rules[rng.choice(self.leaving[path[-1]])][1])
        return path[turn], path[2]

    def _named(self, rng: random.Random, numbers: list[int], renamed: set[int]) -> dict[int, int]:
        pool = dict[int, int]()
        kept = set(numbers) - renamed
        for number in numbers:
            name = number
            while number in renamed and (name == number or name in kept or name in pool):
                name = rng.randrange(BASE**self.digits)
            pool[name] = number
        return pool

    def problem(
        self,
        rng: random.Random,
        shown: int,
        renamed: float,
        near: int | None = None,
        oracle: str = "kept",
        turn: int = 0,
    ) -> Problem:
        """One useful rule among others, at any place or among the last `near`. The first share `renamed` of all rules
        get new names. The useful one is `"kept"` as it is, `"absent"`, or `"renamed"` in any case.
        """
        state, goal = self._question(rng, turn)
        useful = self.useful(state, goal)
        wanted = rng.choice(useful)
        drawn = rng.sample(range(len(self.rules)), shown + len(useful))
        numbers = [number for number in drawn if number not in useful][:shown]
        if oracle != "absent":
            numbers[-1 - rng.randrange(min(near or shown, shown))] = wanted
        changed = {n for n in numbers if n < renamed * len(self.rules) or (n == wanted and oracle == "renamed")}
        pool = self._named(rng, numbers, changed)
        return Problem(state, goal, pool, next((name for name in pool if pool[name] == wanted), wanted))

    def retrieved(self, rng: random.Random, shown: int, beta: float) -> Problem:
        """Rules drawn with weight exp(beta x relevance), best last, all under new names. None need be useful."""
        state, goal = self._question(rng, 0)
        useful = self.useful(state, goal)
        relevance = dict.fromkeys(self.leaving[state], SAME_START) | dict.fromkeys(useful, USEFUL)
        scores = [beta * relevance.get(n, 0) - math.log(rng.expovariate(1)) for n in range(len(self.rules))]
        numbers = sorted(range(len(scores)), key=scores.__getitem__)[-shown:]
        return Problem(state, goal, self._named(rng, numbers, set(numbers)), useful[0])

    def is_right(self, problem: Problem, name: int) -> bool:
        """A name means what the pool says, and otherwise the rule that owns it, unless the pool has renamed that."""
        number = problem.pool.get(name, None if name in problem.pool.values() else name)
        return number in self.useful(problem.state, problem.goal)

    def _spelled(self, name: int) -> list[int]:
        return [name // BASE**place % BASE for place in reversed(range(self.digits))]

    def batch(self, problems: list[Problem]) -> Batch:
        """Each rule is its two propositions and its name; then come the mark, the goal and the state."""
        first = BASE + 1
        prompts = []
        for state, goal, pool, _ in problems:
            rules = (
                [first + self.rules[n][1], first + self.rules[n][0], *self._spelled(name)] for name, n in pool.items()
            )
            prompts.append([token for rule in rules for token in rule] + [BASE, first + goal, first + state])
        return Batch.of(torch.tensor(prompts), torch.tensor([self._spelled(problem.answer) for problem in problems]))


RENAMED, TRAINED, NEAR = 0.1, 8, 3  # share of rules in the probes; most rules, and the useful one's place, otherwise
TESTED = (8, 16, 32, 64, 128)
BETAS = (0, 1)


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
        digits = self.world.digits
        names = torch.zeros(len(problems), dtype=torch.long)
        ids = self.world.batch(problems).ids
        ids = ids[:, : ids.shape[1] + 1 - digits]
        for _ in range(digits):
            ids = torch.cat([ids, best_tokens(model, ids, 1)], dim=1)
            names = names * BASE + ids[:, -1]
        is_name = (ids[:, -digits:] < BASE).all(1).tolist()
        answers = zip(problems, names.tolist(), is_name, strict=True)
        return fmean(is_whole and self.world.is_right(problem, name) for problem, name, is_whole in answers)

    def measure(self, run: Row, checkpoint: Path) -> Row:
        world = self.world
        is_probed = run["task"] == "probes"
        offset = run["offset"]
        tests = random.Random("test")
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
                label = "Transformer" if offset is None else f"offset {offset:g}"
                history = probed["history"]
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
