"""Retrieval of a many-token value by its key, where weights can learn the usual value but not this prompt's."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from read_twice.studies.experiments.fitting import Batch, generator
from read_twice.studies.runner import Row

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
        rng, keys = generator("pairs"), dict[tuple[int, ...], None]()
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
