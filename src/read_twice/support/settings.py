"""Ties a folder of resumable work to the settings that it was started with."""

import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from read_twice.support.files import require_free, require_output_folder, write_text

NAME = "settings.json"


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise ValueError(
            f"{path} is damaged, so the work beside it cannot be resumed. Choose another folder."
        ) from None


def differences(recorded: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """A phrase for each setting that has changed."""
    changed = [name for name in {**settings, **recorded} if settings.get(name) != recorded.get(name)]
    return [f"{name} was {recorded.get(name)!r:.70}, not {settings.get(name)!r:.70}" for name in changed]


def require_claimable(folder: Path) -> None:
    """What can be said of a folder before the settings are known, and so before a model is loaded."""
    require_output_folder(folder)
    if not (folder / NAME).exists():
        require_free(folder, "empty it")


def claim(
    folder: Path,
    settings: dict[str, Any],
    version: int,
    *,
    compared_as: Mapping[str, Callable[[Any], Any]] | None = None,
    newer: Collection[str] = (),
) -> None:
    """Records the settings in a new folder, or checks that they are the folder's own.

    Args:
        folder: of the work.
        settings: anything that JSON can hold.
        version: of the folder's format.
        compared_as: for some settings, a function that gives the part of the value that must stay the same.
        newer: settings that earlier releases did not record, and that their folders may therefore lack.
    """
    path = folder / NAME
    settings = json.loads(json.dumps({"version": version} | settings))
    if not path.exists():
        require_free(folder, "empty it")
        return write_json(path, settings)
    recorded = {name: settings[name] for name in newer} | read_settings(path)
    for name, essence in (compared_as or {}).items():
        if name in recorded and name in settings:
            recorded[name], settings[name] = essence(recorded[name]), essence(settings[name])
    if listed := "; ".join(differences(recorded, settings)):
        raise ValueError(f"{folder} holds work with other settings ({listed}). Restore them, or choose another folder.")
