"""Trains on small cases of a task before large ones, which a small model does not learn from in minutes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel

from read_twice.studies.experiments.fitting import Batch, Fitting

Size = tuple[int, int]  # the numbers of items in a task's two parts


@dataclass(frozen=True)
class Curriculum:
    """The `sizes` open in turn during the first `opening` share of the steps. A batch is of any open size.

    It holds about `items` items, in at most the fitting's number of rows.
    """

    fitting: Fitting
    sizes: tuple[Size, ...]
    opening: float
    items: int

    def run(
        self,
        model: PreTrainedModel,
        draw: Callable[[torch.Generator, int, Size, bool], Batch],
        seed: int,
        checkpoint: Path,
    ) -> None:
        """`draw` gets the number of rows, the size, and whether the two parts change places, as half of them do."""
        opened = self.sizes[:1]

        def open_sizes(progress: float) -> None:
            nonlocal opened
            opened = self.sizes[: 1 + int(progress / self.opening * len(self.sizes))]

        def draw_open(rng: torch.Generator, most_rows: int) -> Batch:
            size = opened[int(torch.randint(len(opened), (), generator=rng))]
            rows = min(most_rows, max(1, self.items // sum(size)))
            return draw(rng, rows, size, bool(torch.randint(2, (), generator=rng)))

        self.fitting.run(model, draw_open, seed, checkpoint, before_step=open_sizes)
