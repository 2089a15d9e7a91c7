"""Everything that a cache knows at one moment, as a value: its layers' states and a record of the tokens read.

`generate` uses it to tell a whole conversation from its new tokens alone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.runtime.layer_states import (
    KeyValues,
    LayerState,
    flatten_state,
    kind_of,
    unflatten_state,
    with_key_values,
)

PRIME = 2**31 - 1
OPENING = 16  # tokens
UNKNOWN = -1  # the digest of anything read as embeddings


class History(NamedTuple):
    """Int64 tensors with one entry a row.

    Attributes:
        columns: the caller's columns, padding included.
        tokens: the caller's real tokens.
        digest: a checksum of those tokens that does not depend on padding or on how they were split into calls.
        opening: the same for the first OPENING of them.
    """

    columns: Tensor
    tokens: Tensor
    digest: Tensor
    opening: Tensor

    @classmethod
    def empty(cls, batch: int, device: torch.device) -> "History":
        return cls(*(torch.zeros(batch, dtype=torch.long, device=device) for _ in cls._fields))

    def to(self, device: torch.device) -> "History":
        return History(*(part.to(device) for part in self))

    def extended(self, input_ids: Tensor | None, mask: Tensor | None, length: int) -> "History":
        device = self.tokens.device
        real = torch.ones(1, length, dtype=torch.long, device=device) if mask is None else mask.to(device, torch.long)
        counts = self.tokens[:, None] + real.cumsum(1)
        if input_ids is None:
            digest = opening = torch.full_like(self.digest, UNKNOWN)
        else:
            seeds = (counts * 1103515245 + 12345) % PRIME
            terms = seeds * seeds % PRIME * seeds % PRIME * (input_ids.to(device, torch.long) + 1) % PRIME * real
            digest = torch.where(self.digest == UNKNOWN, UNKNOWN, (self.digest + terms.sum(1)) % PRIME)
            opening = (self.opening + (terms * (counts <= OPENING)).sum(1)) % PRIME
        return History(self.columns + length, self.tokens + real.sum(1), digest, opening)

    def unread(self, input_ids: Tensor | None, mask: Tensor) -> Tensor | None:
        """If the input begins with this history, the mask of the tokens after it; if it is all new, None."""
        read = mask & (mask.cumsum(1) <= self.tokens[:, None])
        if input_ids is None or bool((self.digest == UNKNOWN).any()):
            return mask & ~read if bool((read.sum(1) == self.tokens).all()) else None
        given = History.empty(mask.shape[0], mask.device).extended(input_ids, read, mask.shape[1])
        same = (given.tokens == self.tokens) & (given.digest == self.digest)
        if bool(same.all()):
            return mask & ~read
        if bool(((given.opening == self.opening) & (self.tokens > 0)).any()):
            raise ValueError(
                f"The input begins like the tokens in the cache, but row {int((~same).nonzero()[0])} does not hold "
                "them all unchanged. A recurrent state cannot forget: pass the exact earlier ids (the `sequences` "
                "that `generate` returned) plus the new ones, or the new ones alone. To read this whole input after "
                "the cache, give an `attention_mask` that covers the cache's length as well."
            )
        return None


Structure = Sequence[tuple[str, int]]  # each layer's kind of state, and how many tensors it has


class Snapshot(NamedTuple):
    """Tensors have one entry a row, and nothing ever writes to them.

    Attributes:
        states: each layer's state.
        positions: real tokens read, with those that `generate` added.
        prefix: how many of them the encoder read.
        last_hidden: the backbone's last output, from which the next token is predicted.
        history: what the caller sent.
    """

    states: tuple[LayerState, ...]
    positions: Tensor
    prefix: Tensor
    last_hidden: Tensor
    history: History

    @property
    def structure(self) -> Structure:
        return [(kind_of(state), len(flatten_state(state))) for state in self.states]

    def named_tensors(self) -> dict[str, Tensor]:
        """Every tensor, under its name in a saved state."""
        named = {
            f"layers.{layer}.{index}": tensor
            for layer, state in enumerate(self.states)
            for index, tensor in enumerate(flatten_state(state))
        }
        named |= {"positions": self.positions, "prefix": self.prefix, "last_hidden": self.last_hidden}
        return named | {f"history.{name}": tensor for name, tensor in self.history._asdict().items()}

    @classmethod
    def from_named(cls, named: dict[str, Tensor], structure: Structure) -> "Snapshot":
        states = tuple(
            unflatten_state(kind, layer_tensors(named, layer, size)) for layer, (kind, size) in enumerate(structure)
        )
        history = History(*(named[f"history.{name}"] for name in History._fields))
        return cls(states, named["positions"], named["prefix"], named["last_hidden"], history)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Snapshot":
        changed = {name: function(tensor) for name, tensor in self.named_tensors().items()}
        return self.from_named(changed, self.structure)

    def rows(self, places: list[int]) -> "Snapshot":
        """Returns a copy of the given batch rows, without the slots that only other rows used."""
        return self.with_key_slots(int(self.positions[places].max())).map(lambda tensor: tensor[places])

    def with_key_slots(self, count: int) -> "Snapshot":
        """Gives full attention's keys and values `count` slots, by adding or removing unused ones at their start."""

        def resized(part: Tensor) -> Tensor:
            missing = count - part.shape[1]
            return F.pad(part, (0, 0, 0, 0, missing, 0)) if missing > 0 else part[:, -missing:]

        states = (with_key_values(state, lambda own: KeyValues(*map(resized, own))) for state in self.states)
        return self._replace(states=tuple(states))


def stacked(snapshots: Sequence[Snapshot]) -> Snapshot:
    """Joins the rows of several snapshots into one batch."""
    if len(snapshots) == 1:
        return snapshots[0]
    longest = max(int(snapshot.positions.max()) for snapshot in snapshots)
    parts = [snapshot.with_key_slots(longest).named_tensors() for snapshot in snapshots]
    joined = {name: torch.cat([named[name] for named in parts]) for name in parts[0]}
    return Snapshot.from_named(joined, snapshots[0].structure)


def layer_tensors(named: dict[str, Tensor], layer: int, size: int) -> list[Tensor]:
    return [named[f"layers.{layer}.{index}"] for index in range(size)]


class Recording(NamedTuple):
    """One forward call that can be undone: `after(n)` is the snapshot after only its first n columns."""

    length: int
    after: Callable[[int], Snapshot | None]
