"""Decodes the answers of several requests together, each under its own options. They may join at any step."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from read_twice.generation.crowding import follow_the_kernels, yielding_to_neighbours
from read_twice.server.answer import Answer
from read_twice.server.failures import failing_alone
from read_twice.state.cache import RecurrentCache
from read_twice.state.snapshot import Snapshot


@dataclass
class Row:
    """One request's part of a batch.

    Attributes:
        ids: [1, length], its prompt and what was written since.
        processors, criteria: as `generate` made them from its options.
        generator: its own source of random numbers, or None if it is greedy.
    """

    answer: Answer
    ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    generator: torch.Generator | None

    @property
    def is_done(self) -> bool:
        return self.answer.channel.is_closed

    def write(self, logits: Tensor) -> None:
        """Chooses the next token from its logits, [1, vocabulary]."""
        with failing_alone(self.answer.channel, self.answer.job):
            scores = self.processors(self.ids, logits)
            if self.generator is None:
                token = scores.argmax(-1, keepdim=True)
            else:
                token = torch.multinomial(scores.softmax(-1), 1, generator=self.generator)
            self.ids = torch.cat([self.ids, token], dim=1)
            self.answer.add(int(token))
            if self.answer.has_ended or self.criteria(self.ids, scores).item():
                self.answer.finish()


class Batch:
    """For a JRT or GatedSSM, whose states have one size and so need no padding."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.cache = model, model.cache_class()
        self._rows: list[Row] = []  # those of the cache
        self._joining: list[tuple[Row, Snapshot]] = []
        self._running = ExitStack()

    @property
    def rows(self) -> list[Row]:
        return [row for row in (*self._rows, *(row for row, _ in self._joining)) if not row.is_done]

    def join(self, row: Row, cache: RecurrentCache) -> None:
        """`cache` has read all the row's ids but the last."""
        assert cache.snapshot is not None
        self._joining.append((row, cache.snapshot))

    @torch.no_grad()
    def step(self) -> None:
        # Regrouping copies every state, so a few finished rows may ride along.
        if self._joining or 2 * len(self.rows) <= len(self._rows):
            self._regroup()
        if not self._rows:
            return
        with yielding_to_neighbours():
            follow_the_kernels()
            ids = torch.cat([row.ids[:, -1:] for row in self._rows])
            logits = self.model(input_ids=ids, cache=self.cache, return_dict=True).logits[:, -1].float()
            for row, own in zip(self._rows, logits, strict=True):
                if not row.is_done:
                    row.write(own[None].to(row.ids.device))

    def clear(self) -> None:
        self._running.close()
        self._rows, self._joining, self.cache = [], [], self.model.cache_class()

    def _regroup(self) -> None:
        held = [(row, self.cache.snapshot, place) for place, row in enumerate(self._rows)]
        members: list[tuple[Row, Any, int]] = [*held, *((row, snapshot, 0) for row, snapshot in self._joining)]
        members = [member for member in members if not member[0].is_done]
        if not members:
            return self.clear()
        if not self.cache.in_transaction:
            self._running.enter_context(self.cache.transaction(self.model.get_decoder(), is_callers=False))
        parts = [(snapshot.named_tensors(), place) for _, snapshot, place in members]
        joined = {name: _joined([named[name][place : place + 1] for named, place in parts]) for name in parts[0][0]}
        self.cache.commit(Snapshot.from_named(joined, members[0][1].structure))
        self._rows, self._joining = [row for row, _, _ in members], []


def _joined(rows: list[Tensor]) -> Tensor:
    return rows[0] if len(rows) == 1 else torch.cat(rows)
