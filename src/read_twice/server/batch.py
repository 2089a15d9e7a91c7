"""Decodes the answers of several requests together, each under its own options. They may join at any step."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel, StoppingCriteriaList

from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.choosing import Chooser
from read_twice.runtime.decoding import Decoder, adaptive_threads
from read_twice.runtime.snapshot import Snapshot, stacked
from read_twice.server.answer import PartialAnswer
from read_twice.server.job import failing_alone


@dataclass
class Row:
    """One request's part of a batch.

    Attributes:
        ids: [1, length], its prompt and what was written since.
        chooser, criteria: as `generate` made them from its options, with random numbers of its own.
        vocabulary: the width of its logits, once it has seen some.
    """

    answer: PartialAnswer
    ids: Tensor
    chooser: Chooser
    criteria: StoppingCriteriaList
    vocabulary: int = 0

    @property
    def is_done(self) -> bool:
        return self.answer.channel.is_closed

    def write(self, logits: Tensor) -> None:
        """Chooses the next token from its logits, [1, vocabulary]."""
        self.vocabulary = logits.shape[1]
        with failing_alone(self.answer.channel, self.answer.job):
            self._add(self.chooser.choose(self.ids, logits))

    def write_forced(self) -> int:
        """Writes the tokens that its grammar leaves no choice about, and counts them."""
        before = self.ids.shape[1]
        with failing_alone(self.answer.channel, self.answer.job):
            while not self.is_done and (token := self.chooser.forced(self.ids, [0], self.vocabulary)) is not None:
                self._add(token)
        return self.ids.shape[1] - before

    def _add(self, token: Tensor) -> None:
        self.ids = torch.cat([self.ids, token[:, None]], dim=1)
        self.answer.add(int(token))
        if self.answer.has_ended or self.criteria(self.ids, None).item():
            self.answer.finish()


class Batch:
    """For our models, whose rows need no mask to share a batch, however much each has read."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.cache = model.cache_class()
        self._rows: list[Row] = []  # those of the cache
        self._joining: list[tuple[Row, Snapshot]] = []
        self._running = ExitStack()
        self._decoder: Decoder | None = None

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
        if self._decoder is None:
            return
        # Rows advance in step, so only one that is alone can have its forced tokens read in one pass.
        unread = 1 + (self._rows[0].write_forced() if len(self._rows) == 1 else 0)
        if not self.rows:
            return
        with adaptive_threads():
            ids = torch.cat([row.ids[:, -unread:] for row in self._rows])
            logits = self._decoder.read(ids)
            for row, own in zip(self._rows, logits, strict=True):
                if not row.is_done:
                    row.write(own[None].to(row.ids.device))

    def clear(self) -> None:
        self._running.close()
        self._rows, self._joining, self.cache, self._decoder = [], [], self.model.cache_class(), None

    def _regroup(self) -> None:
        joining = [pair for pair in self._joining if not pair[0].is_done]  # asked once: a client may leave at any time
        rows = [row for row, _ in joining]
        parts = [snapshot for _, snapshot in joining]
        if self._decoder is not None and (places := [n for n, row in enumerate(self._rows) if not row.is_done]):
            self._decoder.commit()
            held = self.cache.snapshot
            assert held is not None
            parts.insert(0, held if len(places) == len(self._rows) else held.rows(places))
            rows[:0] = [self._rows[place] for place in places]
        if not rows:
            return self.clear()
        if not self.cache.in_transaction:
            self._running.enter_context(self.cache.transaction(self.model.get_decoder(), is_callers=False))
        self.cache.commit(stacked(parts))
        self._rows, self._joining, self._decoder = rows, [], Decoder(self.model, self.cache)
