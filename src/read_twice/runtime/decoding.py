"""Decoding on a CPU: advances a cache token by token in buffers of its own, and commits once.

While another process has one of the cores, a team of threads waits for that core at every operator. The native kernels
notice, and work with fewer. torch's own small operators between them would still wait.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from read_twice.kernels.extension import builds, load
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.choosing import Chooser
from read_twice.runtime.snapshot import Snapshot, stacked

_wanted_threads: ContextVar[int] = ContextVar("wanted_threads", default=1)


@contextmanager
def adaptive_threads() -> Iterator[None]:
    """Lets `sync_torch_threads` lower torch's number of threads, and restores it."""
    threads = torch.get_num_threads()
    token = _wanted_threads.set(threads)
    try:
        yield
    finally:
        _wanted_threads.reset(token)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def sync_torch_threads() -> None:
    wanted = _wanted_threads.get()
    if wanted > 1 and builds() and (threads := load().team_size(wanted)) != torch.get_num_threads():
        torch.set_num_threads(threads)


class Decoder:
    """Use it inside the cache's transaction. It runs natively where it can, and otherwise calls the model.

    The cache is out of date until `commit`. Without `keeps_state`, the rows that were retired are then missing.
    """

    def __init__(self, model: Any, cache: RecurrentCache, keeps_state: bool = True) -> None:
        self.model = model
        self.cache = cache
        self.keeps_state = keeps_state
        self.rows = cache.batch_size
        self._held = list(range(self.rows))  # those that are being computed
        self._retired: dict[int, Snapshot | None] = {}
        self._steps: Any = None
        self._may_be_native = True
        self._limits = model.get_decoder().limits

    def read(self, ids: Tensor) -> Tensor:
        """From [rows, length] to the float32 logits of the next token. Those of a retired row mean nothing."""
        sync_torch_threads()
        is_whole = len(self._held) == self.rows
        own = ids if is_whole else ids[self._held]
        if self._may_be_native and not (self._steps is not None and self._steps.can_read(ids.shape[1])):
            self._hand_back()
            self._steps = self.model._native_steps(self.cache, ids.shape[1])
            self._may_be_native = self._steps is not None
        if self._steps is not None:
            logits = self._steps.read(own)
            if self._limits.reach is not None:
                self._limits.warn_beyond_reach(int(self._steps.past.max()))
        else:
            output = self.model(input_ids=own, cache=self.cache, logits_to_keep=1, return_dict=True)
            logits = output.logits[:, -1].to(ids.device, torch.float32)
        if is_whole:
            return logits
        return logits.new_zeros(self.rows, logits.shape[1]).index_copy_(0, ids.new_tensor(self._held).long(), logits)

    def retire(self, rows: Sequence[int]) -> None:
        """These rows' states stay as they are now. Regrouping copies the others, so a few may ride along unheeded."""
        current = self._current() if self.keeps_state else None
        for row in rows:
            self._retired[row] = current and current.rows([self._held.index(row)])
        live = [place for place, row in enumerate(self._held) if row not in self._retired]
        if 2 * len(live) <= len(self._held):
            self.cache.commit((current or self._current()).rows(live))
            self._steps, self._held = None, [self._held[place] for place in live]

    def commit(self) -> None:
        self._hand_back()
        if self._retired and self.keeps_state:
            last = self._current()
            whole = stacked([self._retired.get(row) or last.rows([self._held.index(row)]) for row in range(self.rows)])
            columns = last.history.columns[:1].repeat(self.rows)  # padding counts among them
            self.cache.commit(whole._replace(history=whole.history._replace(columns=columns)))
            self._held = list(range(self.rows))
            self._retired = {}

    def _current(self) -> Snapshot:
        snapshot = self.cache.snapshot if self._steps is None else self._steps.snapshot()
        assert snapshot is not None
        return snapshot

    def _hand_back(self) -> None:
        self.cache.commit(self._current())
        self._steps = None


def write_tokens(
    decoder: Decoder,
    ids: Tensor,
    logits: Tensor,
    chooser: Chooser,
    criteria: StoppingCriteriaList,
    pad: int | None,
    streamer: Any,
) -> Tensor:
    """`ids` and the new tokens. The decoder has read all of `ids`, which gave `logits`, and ends one token behind.

    A row that has stopped is filled with `pad`, or without one goes on until all have stopped.
    """
    size = logits.shape[1]
    read = ids.shape[1]
    live = list(range(len(ids)))
    stopped = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    while True:
        # The tokens that a grammar forces wait, and are read in one pass when logits are next needed.
        tokens = chooser.forced(ids, live, size) if read < ids.shape[1] else None
        if tokens is None:
            if read < ids.shape[1]:
                logits = decoder.read(ids[:, read:])
                read = ids.shape[1]
            tokens = chooser.choose(ids, logits)
        if pad is not None and len(live) < len(ids):
            tokens = tokens.masked_fill(stopped, pad)
        ids = torch.cat([ids, tokens[:, None]], dim=1)
        stopped = stopped | criteria(ids, None)
        if streamer is not None:
            streamer.put(tokens)
        flags = stopped.tolist()
        if all(flags):
            break
        if pad is not None and (ending := [row for row in live if flags[row]]):
            logits = decoder.read(ids[:, read:])
            read = ids.shape[1]
            decoder.retire(ending)
            live = [row for row in live if not flags[row]]

    if streamer is not None:
        streamer.end()
    if decoder.keeps_state:
        if read < ids.shape[1] - 1:
            decoder.read(ids[:, read:-1])
        decoder.commit()
    return ids
