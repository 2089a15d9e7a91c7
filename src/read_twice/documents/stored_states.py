"""The states after the starts of prompts, which the server and `Toolbox` keep under a cap on memory."""

import hashlib
import itertools
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.layer_states import KeyValues, key_values_of, with_key_values
from read_twice.runtime.plan import ReadingPlan, plan_reading

SHORTEST_PIECE, LONGEST_PIECE = 16, 1024  # tokens
Buffer = tuple[int, int]  # the address and the size of a tensor's memory


def key_of(ids: Sequence[int], before: bytes) -> bytes:
    """A name for these tokens, as they follow those that `before` names."""
    return hashlib.sha256(before + array("q", ids).tobytes()).digest()


PieceKeys = list[KeyValues]  # of one piece's tokens, in each layer that keeps all


class StoredState(NamedTuple):
    """A state without what grows, and apart from it the keys and values of each piece that it has read.

    All the states that have read a piece share its keys and values, whichever prompt they were stored for.
    """

    fixed: RecurrentCache
    pieces: tuple[PieceKeys, ...] = ()

    @classmethod
    def of(cls, cache: RecurrentCache, pieces: Sequence[PieceKeys]) -> "StoredState":
        return cls(_with_grown(cache, lambda _, whole: _copy_of(whole, slice(0))), tuple(pieces))

    def restored(self) -> RecurrentCache:
        """A cache that may be continued."""

        def joined(layer: int, _: KeyValues) -> KeyValues:
            parts = zip(*(piece[layer] for piece in self.pieces), strict=True)
            return KeyValues(*(torch.cat(part, dim=1) for part in parts))

        return _with_grown(self.fixed, joined)

    def buffers(self) -> set[Buffer]:
        assert self.fixed.snapshot is not None
        grown = (part for piece in self.pieces for layer in piece for part in layer)
        storages = (tensor.untyped_storage() for tensor in (*self.fixed.snapshot.named_tensors().values(), *grown))
        return {(storage.data_ptr(), storage.nbytes()) for storage in storages}


def _grown(cache: RecurrentCache) -> list[KeyValues]:
    assert cache.snapshot is not None
    return [found for found in map(key_values_of, cache.snapshot.states) if found is not None]


def _with_grown(cache: RecurrentCache, change: Callable[[int, KeyValues], KeyValues]) -> RecurrentCache:
    """A copy of the cache, with the keys and values of the nth layer that keeps all changed."""
    assert cache.snapshot is not None
    numbers = itertools.count()
    states = [with_key_values(state, lambda own: change(next(numbers), own)) for state in cache.snapshot.states]
    changed = cache.copy()
    changed.commit(cache.snapshot._replace(states=tuple(states)))
    return changed


def _copy_of(whole: KeyValues, tokens: slice) -> KeyValues:
    return KeyValues(*(part[:, tokens].clone(memory_format=torch.contiguous_format) for part in whole))


class LRUCache:
    """Holds states, of which the least recently used goes first. Memory that several share counts once.

    Attributes:
        capacity: in bytes.
        nbytes: what the states take.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._entries: OrderedDict[bytes, StoredState] = OrderedDict()
        self._holders: Counter[Buffer] = Counter()

    def get(self, key: bytes) -> StoredState | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: bytes, state: StoredState) -> None:
        """Keeps the state, unless it is larger than the whole store."""
        buffers = state.buffers()
        if self.get(key) is not None or sum(size for _, size in buffers) > self.capacity:
            return
        self._entries[key] = state
        self.nbytes += sum(size for address, size in buffers if (address, size) not in self._holders)
        self._holders.update(buffers)
        while self.nbytes > self.capacity:
            _, oldest = self._entries.popitem(last=False)
            for buffer in oldest.buffers():
                self._holders[buffer] -= 1
                if not self._holders[buffer]:
                    del self._holders[buffer]
                    self.nbytes -= buffer[1]


class StoredStates:
    """Reads a prompt from the latest stored state that it begins with.

    A prompt is read in pieces, and a stored state is known by all the pieces that it has read.
    So a hit goes on with the very calls that a miss would make, and gives the same bits. That is
    also why the state after an answer is not kept: it was made token by token, and so is rounded differently.

    `marks` are the special tokens. A piece ends at one, since that is where a chat's messages end. One also
    ends at a message's last token that `ends_line`, since that is where a question follows a document.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        marks: Collection[int],
        store: LRUCache,
        ends_line: Callable[[int], bool] = lambda _: False,
    ) -> None:
        self.ends_line = ends_line
        self.model = model
        self.backbone = model.get_decoder()
        self.marks = marks
        self.store = store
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
        message_ends = (end for end, token in enumerate(ids, 1) if token in self.marks)
        lines = (self._last_line(ids, *span) for span in itertools.pairwise([0, *message_ends, len(ids)]))
        return sorted({*ends, *(line for line in lines if line and ends and line > ends[0])})

    def _last_line(self, ids: list[int], start: int, end: int) -> int | None:
        """Where it starts, in a message that is longer than a piece."""
        places = range(end - 2, end - self.longest, -1) if end - start > self.longest else ()
        return next((place for place in places if self.ends_line(ids[place - 1])), None)

    @torch.no_grad()
    def read(
        self, ids: list[int], pause: Callable[[], None] = lambda: None, owner: bytes = b"", is_whole: bool = False
    ) -> tuple[RecurrentCache, int]:
        """A state for `generate` to continue, and how many tokens came from what its `owner` has stored.

        It has read all but the last piece of `ids`, or with `is_whole` that too.
        """
        bounds = [0, *self._ends(ids), *([len(ids)] if is_whole else [])]
        pieces = [ids[start:end] for start, end in itertools.pairwise(bounds)]
        keys = list(itertools.accumulate(pieces, lambda key, piece: key_of(piece, key), initial=b"state" + owner))[1:]
        done, found = self._latest(keys)
        cache = self.model.cache_class() if found is None else found.restored()
        grown = [] if found is None else list(found.pieces)
        reused = cache.get_seq_length()

        def keep(index: int) -> None:
            if cache.nbytes > self.store.capacity:
                return
            whole = _grown(cache)
            for tokens in map(slice, bounds[len(grown) :], bounds[len(grown) + 1 : index + 2]) if whole else ():
                grown.append([_copy_of(layer, tokens) for layer in whole])
            self.store.put(keys[index], StoredState.of(cache, grown))

        with cache.transaction(self.backbone, is_callers=True):
            for index in range(done, len(pieces)):
                prefix = {"prefix_lengths": torch.tensor([len(pieces[0])])} if self.has_encoder and not index else {}
                self.backbone(torch.tensor([pieces[index]], device=self.model.device), cache=cache, **prefix)
                if _is_worth_keeping(index, len(pieces)):
                    keep(index)
                try:
                    pause()
                except BaseException:  # a client that timed out will try again
                    keep(index)
                    raise
        return cache, reused

    def _latest(self, keys: list[bytes]) -> tuple[int, StoredState | None]:
        """The most pieces that a stored state has read, and that state."""
        for count in range(len(keys), 0, -1):
            if (found := self.store.get(keys[count - 1])) is not None:
                return count, found
        return 0, None


def _is_worth_keeping(index: int, count: int) -> bool:
    """The next prompt most often parts from this one near its end, or after its system message.

    So these are kept: the first state, the last four, and the 8th, 16th and so on from the end.
    """
    from_the_end = count - index
    return index == 0 or from_the_end <= 4 or from_the_end.bit_count() == 1
