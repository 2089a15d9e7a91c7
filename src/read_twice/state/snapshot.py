"""Everything that a cache knows at one moment, as a value."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.state.history import History
from read_twice.state.layers import KeyValues, LayerState, flatten_state, kind_of, unflatten_state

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

        states = (KeyValues(*map(resized, state)) if isinstance(state, KeyValues) else state for state in self.states)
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
