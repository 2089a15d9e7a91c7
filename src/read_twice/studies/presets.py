"""Changes to a preset, each named by the path to its field, such as `shape.state_size`."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from read_twice.support.checks import require

Preset = TypeVar("Preset")


def _fields_of(value: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return value._asdict() if hasattr(value, "_asdict") else {str(n): item for n, item in enumerate(value)}
    return dict(value) if isinstance(value, Mapping) else None


def _rebuilt(like: Any, fields: dict[str, Any]) -> Any:
    if isinstance(like, Mapping):
        return fields
    return type(like)(fields.values()) if type(like) in (tuple, list) else type(like)(**fields)


def changed(preset: Preset, changes: Mapping[str, Any]) -> Preset:
    """A copy. An object among the values changes only the fields that it names."""
    for path, value in changes.items():
        preset = _with(preset, path.split("."), value, path)
    return preset


def _with(old: Any, path: list[str], value: Any, whole: str) -> Any:
    if not path:
        return _in_place_of(old, value, whole)
    fields = _fields_of(old) or {}
    name, *rest = path
    is_open = isinstance(old, Mapping) and not rest  # a config's or Trainer's fields, which those check
    require(
        name in fields or is_open,
        f"`{whole}` names no setting. There, the preset has: {', '.join(fields) or 'one value'}.",
    )
    return _rebuilt(old, fields | {name: _with(fields.get(name), rest, value, whole)})


def _in_place_of(old: Any, value: Any, whole: str) -> Any:
    if isinstance(value, dict) and _fields_of(old) is not None:
        for name, item in value.items():
            old = _with(old, name.split("."), item, f"{whole}.{name}")
        return old
    if type(old) in (tuple, list):
        items = value if isinstance(value, list) else [value]
        return type(old)(_in_place_of(old[0] if old else None, item, whole) for item in items)
    if isinstance(value, list) and hasattr(old, "_fields") and len(value) == len(old):
        return type(old)(*(_in_place_of(*pair, whole) for pair in zip(old, value, strict=True)))
    are_numbers = {type(old), type(value)} <= {int, float}
    require(
        old is None or value is None or are_numbers or type(old) is type(value),
        f"`{whole}` takes a value like {old!r:.80}, not {value!r:.40}.",
    )
    return float(value) if are_numbers and type(old) is float else value


def described(preset: Any, path: str = "") -> Iterator[str]:
    """A line for each setting, as it would be changed."""
    fields = _fields_of(preset)
    if fields is None or (type(preset) in (tuple, list) and all(_fields_of(item) is None for item in preset)):
        yield f"{path}={json.dumps(preset, default=str)}"
    else:
        for name, value in fields.items():
            yield from described(value, f"{path}.{name}".lstrip("."))


def swept(preset: Preset, folder: Path, sweep: tuple[str, list[Any]] | None) -> dict[Path, Preset]:
    """Each run's folder and preset: one, or one in a subfolder for each value of the sweep."""
    if sweep is None:
        return {folder: preset}
    path, values = sweep
    names = [re.sub(r"[^\w.=+-]+", "_", f"{path}={json.dumps(value)}") for value in values]
    require(len(set(names)) == len(names), "--sweep has a value twice.")
    return {folder / name: changed(preset, {path: value}) for name, value in zip(names, values, strict=True)}
