"""Finds where an interrupted Trainer run can resume."""

import json
import re
from pathlib import Path


def last_whole_checkpoint(folder: Path) -> str | None:
    """Trainer writes its state last, so a checkpoint whose state parses was not cut short."""
    numbered = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for path in sorted(numbered, key=lambda path: -int(path.name.partition("-")[2])):
        try:
            json.loads((path / "trainer_state.json").read_bytes())
        except (OSError, ValueError):
            continue
        return str(path)
    return None
