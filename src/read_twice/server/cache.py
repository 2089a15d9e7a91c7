"""What the server keeps between requests, under a cap on memory: the states after prompts, and the scorers' keys."""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from read_twice.generation.plan import ReadingPlan, plan_reading
from read_twice.selection.corpus import Chunk, Encoder
from read_twice.server.job import ClientLeft
from read_twice.state.cache import RecurrentCache
from read_twice.state.windows import alone_in_memory

SHORTEST_PIECE, LONGEST_PIECE = 16, 1024  # tokens
END_OF_UNIT = -1  # in the name of a chunk


def key_of(ids: Sequence[int], before: bytes) -> bytes:
    """A name for these tokens, as they follow those that `before` names."""
    return hashlib.sha256(before + array("q", ids).tobytes()).digest()


class LRUCache:
    """The least recently used entry goes first. An entry is whole when it is put, and never changes afterwards.

    Attributes:
        capacity: in bytes.
        nbytes: what the entries take.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.nbytes = capacity, 0
        self._entries: OrderedDict[bytes, Any] = OrderedDict()

    def get(self, key: bytes) -> Any:
        """The entry, or None."""
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: bytes, entry: Any) -> None:
        """`entry` has `nbytes`. One that is larger than the whole store is not kept."""
        if self.get(key) is not None or entry.nbytes > self.capacity:
            return
        self._entries[key] = entry
        self.nbytes += entry.nbytes
        while self.nbytes > self.capacity:
            self.nbytes -= self._entries.popitem(last=False)[1].nbytes


class StoredKeys:
    """One request's source of keys. It encodes only the chunks that the store lacks.

    A chunk's keys depend on its own tokens alone. Each is encoded in a call of its own, so that not even their rounding
    depends on which other chunks were found.

    Attributes:
        reused: the most tokens whose keys every encoder found.
        nbytes: of all the keys that the request needed.
    """

    def __init__(self, store: LRUCache, pause: Callable[[], None]) -> None:
        self.store, self.pause, self.nbytes = store, pause, 0
        self._found: list[int] = []

    @property
    def reused(self) -> int:
        return min(self._found, default=0)

    def encode(self, encoder: Encoder, chunks: Sequence[Chunk]) -> Iterator[Tensor]:
        rows = [[token for unit in (chunk.context, *chunk.units) for token in (*unit, END_OF_UNIT)] for chunk in chunks]
        names = [key_of(row, encoder.name.encode()) for row in rows]
        found = [self.store.get(name) for name in names]  # first, so that new chunks do not push these out unused
        hits = (chunk for chunk, keys in zip(chunks, found, strict=True) if keys is not None)
        self._found.append(sum(chunk.size for chunk in hits))
        for chunk, name, keys in zip(chunks, names, found, strict=True):
            if keys is None:
                self.pause()
                (keys,) = encoder.encode([chunk])
                self.store.put(name, keys)
            self.nbytes += keys.nbytes
            yield keys


class StoredStates:
    """Reads a prompt from the latest stored state that it begins with.

    A prompt is read in pieces, and where a piece ends depends only on the tokens up to there. A stored state is one at
    the end of a piece, so a hit goes on with the very calls that a miss would make, and gives the same bits. That is
    also why the state after an answer is not kept: it was made token by token, and so is rounded differently.

    `marks` are the special tokens. A piece ends at one, since that is where a chat's messages end.
    """

    def __init__(self, model: PreTrainedModel, marks: Collection[int], store: LRUCache) -> None:
        self.model, self.backbone, self.marks, self.store = model, model.get_decoder(), marks, store
        self.longest = min(plan_reading(model).chunk_size, LONGEST_PIECE)
        self.has_encoder = model.config.has_encoder

    def obstacle(self, plan: ReadingPlan, length: float) -> str | None:
        """Why no state can serve a prompt of this length, if none can."""
        if plan.repeats > 1:
            return "the prompt is read more than once"
        if self.has_encoder and self.model.config.encoder_length is None:
            return "the model's encoder reads the whole prompt at once"
        if self.has_encoder and length <= self.model.config.encoder_length:
            return f"the model's encoder reads the first {self.model.config.encoder_length:,} tokens at once"
        return None

    def _ends(self, ids: list[int]) -> list[int]:
        """Of all pieces but the last, which `generate` reads. An encoder's prefix is the first."""
        ends = [self.model.config.encoder_length] if self.has_encoder else []
        start = ends[0] if ends else 0
        for end in range(start + 1, len(ids)):
            if end - start == self.longest or (end - start >= SHORTEST_PIECE and ids[end - 1] in self.marks):
                ends.append(start := end)
        return ends

    @torch.no_grad()
    def read(self, ids: list[int], pause: Callable[[], None]) -> tuple[RecurrentCache, int]:
        """A state for `generate` to continue, and how many tokens came from the store."""
        pieces = [ids[start:end] for start, end in itertools.pairwise([0, *self._ends(ids)])]
        keys = list(itertools.accumulate(pieces, lambda key, piece: key_of(piece, key), initial=b"state"))[1:]
        done, cache = self._latest(keys)
        reused = cache.get_seq_length()
        with cache.transaction(self.backbone, is_callers=True):
            for index in range(done, len(pieces)):
                prefix = {"prefix_lengths": torch.tensor([len(pieces[0])])} if self.has_encoder and not index else {}
                self.backbone(torch.tensor([pieces[index]], device=self.model.device), cache=cache, **prefix)
                if _is_worth_keeping(index, len(pieces)):
                    self._keep(keys[index], cache)
                try:
                    pause()
                except ClientLeft:  # a client that timed out will try again
                    self._keep(keys[index], cache)
                    raise
        return cache, reused

    def _latest(self, keys: list[bytes]) -> tuple[int, RecurrentCache]:
        """The most pieces that a stored state has read, and a copy of that state."""
        for count in range(len(keys), 0, -1):
            if (found := self.store.get(keys[count - 1])) is not None:
                return count, found.copy()
        return 0, self.model.cache_class()

    def _keep(self, key: bytes, cache: RecurrentCache) -> None:
        if cache.snapshot is not None and cache.nbytes <= self.store.capacity:
            kept = cache.copy()
            kept.commit(cache.snapshot.map(alone_in_memory))  # or a window's buffer would escape the cap
            self.store.put(key, kept)


def _is_worth_keeping(index: int, count: int) -> bool:
    """The next prompt most often parts from this one near its end, or after its system message.

    So these are kept: the first state, the last four, and the 8th, 16th and so on from the end.
    """
    from_the_end = count - index
    return index == 0 or from_the_end <= 4 or from_the_end.bit_count() == 1
