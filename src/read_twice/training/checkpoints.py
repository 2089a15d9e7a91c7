"""Finds where an interrupted Trainer run can resume."""

import json
import re
from pathlib import Path


def is_whole(folder: Path) -> bool:
    """Trainer writes its state last, so a checkpoint whose state parses was not cut short."""
    try:
        json.loads((folder / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return False
    return True


def last_whole_checkpoint(folder: Path) -> str | None:
    numbered = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    newest_first = sorted(numbered, key=lambda path: -int(path.name.partition("-")[2]))
    return next((str(path) for path in newest_first if is_whole(path)), None)
