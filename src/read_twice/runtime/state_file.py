"""The file format of saved states, which is safetensors.

Its metadata are `format`, `version`, `model_type`, `fingerprint`, `state_kinds`, `state_sizes` and `checksum`, a CRC-32
of all the rest. Its tensors are `positions`, `prefix`, `last_hidden`, `history.*`, and `layers.{i}.{j}`: the j-th
tensor of layer i, in the order of layer_states.py.
"""

import json
from collections.abc import Callable

import torch
from torch import Tensor

from read_twice.runtime.layer_states import HybridState, KeyValues, Window, key_values_of
from read_twice.runtime.snapshot import Snapshot
from read_twice.support.tensor_files import (
    FilePath,
    damaged_file,
    read_metadata,
    read_tensors,
    require_version,
)

STATE_FORMAT = "read-twice-state"
STATE_VERSION = 4
Upgrade = Callable[[dict[str, str], dict[str, Tensor]], dict[str, str]]  # gives an earlier version today's metadata


def state_metadata(snapshot: Snapshot, model_type: str, fingerprint: str) -> dict[str, str]:
    return {
        "format": STATE_FORMAT,
        "version": str(STATE_VERSION),
        "model_type": model_type,
        "fingerprint": fingerprint,
    } | structure_metadata(snapshot)


def structure_metadata(snapshot: Snapshot) -> dict[str, str]:
    return {
        "state_kinds": json.dumps([kind for kind, _ in snapshot.structure]),
        "state_sizes": json.dumps([size for _, size in snapshot.structure]),
    }


def read_state(path: FilePath, model_type: str, upgrade: Upgrade | None) -> tuple[Snapshot, str]:
    """The state, and the fingerprint of the model that wrote it. That model checks the layers' shapes."""
    metadata = read_metadata(path)
    _check_header(path, metadata, model_type)
    named = read_tensors(path, metadata, needs_checksum=metadata["version"] != "1")
    return snapshot_in(path, metadata, named, upgrade), metadata["fingerprint"]


def snapshot_in(
    path: FilePath, metadata: dict[str, str], named: dict[str, Tensor], upgrade: Upgrade | None = None
) -> Snapshot:
    """The state that a file's contents hold."""
    try:
        if upgrade is not None:
            metadata = upgrade(metadata, named)
        kinds = json.loads(metadata["state_kinds"])
        sizes = json.loads(metadata["state_sizes"])
        snapshot = Snapshot.from_named(named, list(zip(kinds, sizes, strict=True)))
    except KeyError as error:
        raise damaged_file(path, f"it lacks {error}") from None
    except (TypeError, ValueError, RecursionError):
        raise damaged_file(path, "its list of layers cannot be read") from None
    if fault := _fault_in(named, snapshot):
        raise damaged_file(path, fault)
    return snapshot


def _check_header(path: FilePath, metadata: dict[str, str], model_type: str) -> None:
    if metadata.get("format") != STATE_FORMAT or not {"version", "model_type", "fingerprint"} <= set(metadata):
        raise ValueError(f"{path} is not a saved state; write one with the cache's `save`.")
    require_version(path, metadata, range(1, STATE_VERSION + 1))
    if metadata["model_type"] != model_type:
        raise ValueError(
            f"{path} holds the state of a {metadata['model_type']} model, not of a {model_type} model; load it with "
            "that model's cache class."
        )


def _fault_in(named: dict[str, Tensor], snapshot: Snapshot) -> str | None:
    """What no state can be like. A file of version 1 has no other guard."""
    if unused := named.keys() - snapshot.named_tensors().keys():
        return f"{min(unused)} belongs to no layer"
    rows = snapshot.positions.shape[:1]
    attended = (
        state.window if isinstance(state, HybridState) else key_values_of(state) or state for state in snapshot.states
    )
    windows = {id(part) for state in attended if isinstance(state, Window | KeyValues) for part in state}
    for name, tensor in named.items():
        is_counter = not name.startswith(("layers.", "last_hidden"))
        has_its_type = tensor.dtype == (torch.int64 if is_counter else torch.float32)
        has_its_type |= tensor.dtype == torch.bfloat16 and id(tensor) in windows
        has_its_rows = tensor.shape[:1] == rows and (tensor.dim() == 1 if is_counter else tensor.dim() > 1)
        if not (has_its_type and has_its_rows):
            return f"{name} has type {tensor.dtype} and shape {tuple(tensor.shape)}"
    history = snapshot.history
    counts = torch.stack([snapshot.prefix, snapshot.positions - snapshot.prefix, history.tokens, history.columns])
    if not counts.numel() or bool((counts < 0).any()):
        return "its counts of tokens are impossible"
    for keys, values in filter(None, map(key_values_of, snapshot.states)):
        if keys.shape != values.shape or keys.shape[1] < int(snapshot.positions.max()):
            return "it holds fewer keys or values than it has read tokens"
    return None
