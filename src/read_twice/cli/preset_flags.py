"""The flags with which `experiment` and `tools study` change a preset."""

import argparse
import json
from pathlib import Path
from typing import Any

from read_twice.cli.options import setting
from read_twice.studies.presets import Preset, changed, swept
from read_twice.support.checks import require


def add_preset_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("changes to the preset")
    group.add_argument("--show", action="store_true", help="print its settings, with any changes, and run nothing")
    group.add_argument("--changes", type=Path, metavar="FILE", help="a JSON object of settings")
    group.add_argument(
        "--set", type=setting, nargs="+", default=[], metavar="NAME=VALUE", help="after those of the file"
    )
    group.add_argument("--sweep", type=setting, metavar="NAME=[VALUE,...]", help="one run for each, in a subfolder")


def presets_of(args: argparse.Namespace, preset: Preset) -> dict[Path, Preset]:
    """By the folder of each run."""
    from_file: Any = {}
    if args.changes is not None:
        try:
            from_file = json.loads(args.changes.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f'{args.changes} is not JSON ({error}). Write it as {{"steps": 100}}.') from None
        require(isinstance(from_file, dict), f"{args.changes} must hold one JSON object of settings.")
    require(
        args.sweep is None or (isinstance(args.sweep[1], list) and args.sweep[1]),
        "--sweep takes a list, as in steps=[10,20].",
    )
    return swept(changed(changed(preset, from_file), dict(args.set)), args.out, args.sweep)
