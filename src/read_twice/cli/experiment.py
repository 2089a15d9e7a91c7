"""Run one of the papers' controlled experiments, and draw its figure."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from read_twice.cli.preset_flags import add_preset_arguments, presets_of
from read_twice.studies.experiments import (
    associative_recall,
    gate_schedule,
    horn_rules,
    key_value,
    set_disjointness,
    set_order,
    toy_gating,
)
from read_twice.studies.experiments.experiment import Experiment
from read_twice.studies.presets import described
from read_twice.studies.runner import processes
from read_twice.support.checks import require
from read_twice.support.dependencies import needs
from read_twice.support.files import write_text
from read_twice.support.settings import require_claimable

EXPERIMENTS: dict[str, Mapping[str, Experiment]] = {
    "set-disjointness": {**set_disjointness.PRESETS, **set_order.PRESETS},
    "associative-recall": associative_recall.PRESETS,
    "toy-gating": toy_gating.PRESETS,
    "key-value": key_value.PRESETS,
    "horn-rules": horn_rules.PRESETS,
    "gate-schedule": gate_schedule.PRESETS,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=EXPERIMENTS)
    parser.add_argument(
        "--preset", default="small",
        help="small (the default); hard, for set-disjointness and gate-schedule; or paper, which needs GPUs",
    )  # fmt: skip
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder, or one to resume")
    parser.add_argument("--seed", type=int, default=0, help="the first of the runs' seeds (default: 0)")
    add_preset_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if not (args.show or args.sweep):
        require_claimable(args.out)
    presets = EXPERIMENTS[args.name]
    require(args.preset in presets, f"{args.name} has no preset {args.preset!r}; choose from {', '.join(presets)}.")
    runs = presets_of(args, presets[args.preset])
    if args.show:
        return print(*described(next(iter(runs.values()))), sep="\n")
    for folder in runs:
        require_claimable(folder)
    needs("matplotlib")
    state = processes()
    reports = {}
    for folder, experiment in runs.items():
        reports[folder.name] = experiment.conduct(folder, args.seed)
    if state.is_main_process:
        report = "\n".join(f"## {name}\n\n{own}" if args.sweep else own for name, own in reports.items())
        if args.sweep:
            write_text(args.out / "sweep.md", report)
        print(f"\n{report}\nWrote {args.out}")
