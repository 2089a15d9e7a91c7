"""Which model wrote a state, and whether a model may continue it."""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

from transformers import PreTrainedModel

from read_twice.runtime.fingerprint import identify
from read_twice.runtime.layer_states import ANY_LENGTH, LayerState, flatten_state, key_values_of, kind_of
from read_twice.runtime.snapshot import Snapshot

ANOTHER_MODEL = (
    "This state was written by another model, or by this one before it changed: the fingerprint of the config, weights "
    "(and their dtype), active adapters and decay scale differs. Load the model that wrote it, or read the text again."
)


class Signature(NamedTuple):
    """What a cache knows of its model. Only the fingerprint outlives a copy or a file.

    Attributes:
        fingerprint: that of the model, or None if only compiled code has used the cache.
        backbone: the model that was last checked against it.
        settings: that model's settings at the time.
        spans_updates: whether the state is carried over optimiser steps, as `detach` declares.
    """

    fingerprint: str | None = None
    backbone: "weakref.ref[PreTrainedModel] | None" = None
    settings: Hashable = None
    spans_updates: bool = False

    def is_of(self, backbone: PreTrainedModel) -> bool:
        return self.backbone is not None and self.backbone() is backbone

    def renewed(self, backbone: PreTrainedModel, snapshot: Snapshot | None, is_strict: bool) -> "Signature":
        """The signature of `backbone`, if it may continue `snapshot`. `is_strict` allows no training in between."""
        is_live = self.is_of(backbone) and not is_strict
        must_not_wait = is_live and not backbone.norm.weight.is_cpu  # a decode step on a GPU
        identity = identify(backbone, compares_values=not must_not_wait)
        if snapshot is not None:
            is_same = self.fingerprint in (None, identity.fingerprint, identity.first_fingerprint)
            only_weights_differ = is_live and self.settings == identity.settings
            if not (is_same or (only_weights_differ and self._expects_other_weights(backbone))):
                raise ValueError(ANOTHER_MODEL)
            if not is_live:
                _require_fit(snapshot, backbone)
        return Signature(identity.fingerprint, weakref.ref(backbone), identity.settings, self.spans_updates)

    def _expects_other_weights(self, backbone: PreTrainedModel) -> bool:
        """In truncated backpropagation they move, and under FSDP a process sees other parts of them at other times."""
        is_sharded = any(hasattr(module, "unshard") for module in backbone.modules())
        return self.spans_updates or backbone.training or is_sharded


def _require_fit(snapshot: Snapshot, backbone: PreTrainedModel) -> None:
    found = [(kind_of(state), _shapes_of(state)) for state in snapshot.states]
    wanted = [(block.state_kind, block.state_shapes) for block in backbone.layers]
    faults = [f"{a} in layer {i}, not {b}" for i, (a, b) in enumerate(zip(found, wanted, strict=False)) if a != b]
    if len(found) != len(wanted):
        faults.append(f"{len(found)} layers, not {len(wanted)}")
    if snapshot.last_hidden.shape[1:] != (backbone.config.hidden_size,):
        faults.append(f"a last output of shape {tuple(snapshot.last_hidden.shape)}")
    if faults:
        raise ValueError(f"This state is damaged, or is another model's: it has {faults[0]}. Read the text again.")


def _shapes_of(state: LayerState) -> list[tuple[int, ...]]:
    """The shapes of a state's tensors without the batch, as a mixer declares them."""
    growing = {id(part) for part in key_values_of(state) or ()}
    return [
        (ANY_LENGTH, *part.shape[2:]) if id(part) in growing else tuple(part.shape[1:]) for part in flatten_state(state)
    ]
