"""Skims only the chunks of a long prompt that the store lacks.

A chunk's keys depend on its own tokens alone. Each is skimmed in a call of its own, so that not even their rounding
depends on which other chunks were found.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor
from transformers import PreTrainedModel

from read_twice.generation.selection.sentences import Sentence
from read_twice.server.job import RequestStatus
from read_twice.server.settings import say
from read_twice.server.store import LRUCache, key_of


class StoredSkims:
    """Stands in for `Skimmer.keys` during one request."""

    def __init__(self, store: LRUCache, status: RequestStatus) -> None:
        self.store, self.status = store, status

    def keys(self, backbone: PreTrainedModel, ids: Sequence[int], chunks: Sequence[list[Sentence]]) -> Iterator[Tensor]:
        skimmer = backbone.skimmer
        rows = [[token for sentence in chunk for token in ids[sentence.start : sentence.end]] for chunk in chunks]
        names = [key_of(row, b"skim") for row in rows]
        found = [self.store.get(name) for name in names]  # first, so that new chunks do not push these out unused
        self.status.report(len(ids), sum(len(keys) for keys in found if keys is not None))
        needed = 0
        for chunk, name, keys in zip(chunks, names, found, strict=True):
            if keys is None:
                self.status.require_waiting()
                (keys,) = type(skimmer).keys(skimmer, backbone, ids, [chunk])
                self.store.put(name, keys)
            needed += keys.nbytes
            yield keys
        if needed > self.store.capacity > 0:
            say(f"This prompt's skim takes {needed / 2**20:,.1f} MiB. Raise --cache-mib to keep all of it.")
