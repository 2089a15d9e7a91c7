"""Named rules `a -> b` between three sets of propositions, and prompts that ask for a rule towards a goal."""

import math
import random
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from read_twice.studies.experiments.fitting import Batch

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
        rng, size = random.Random("rules"), self.size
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
        pool, kept = dict[int, int](), set(numbers) - renamed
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
        wanted, drawn = rng.choice(useful), rng.sample(range(len(self.rules)), shown + len(useful))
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
        first, prompts = BASE + 1, []
        for state, goal, pool, _ in problems:
            rules = (
                [first + self.rules[n][1], first + self.rules[n][0], *self._spelled(name)] for name, n in pool.items()
            )
            prompts.append([token for rule in rules for token in rule] + [BASE, first + goal, first + state])
        return Batch.of(torch.tensor(prompts), torch.tensor([self._spelled(problem.answer) for problem in problems]))
