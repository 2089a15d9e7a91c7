"""Train the example models beside their baselines on invented records, and ask them all about real ones."""

import argparse
from dataclasses import replace
from pathlib import Path

from read_twice.cli.options import add_bfcl_argument, add_encoding_argument
from read_twice.cli.preset_flags import add_preset_arguments, presets_of
from read_twice.cli.training import study_trainings, take_trainer_flags
from read_twice.studies.presets import described
from read_twice.studies.records.lexicon import Lexicon
from read_twice.studies.records.recipe import RECIPE
from read_twice.studies.records.study import RecordStudy, run_names
from read_twice.studies.runner import processes
from read_twice.studies.tools.conversations import usable_turns
from read_twice.studies.tools.evaluation import Serving
from read_twice.studies.tools.recipes import RECIPES
from read_twice.studies.tools.study import read_splits, run_parts
from read_twice.support.checks import require
from read_twice.support.dependencies import needs
from read_twice.support.settings import require_claimable
from read_twice.text.records import Sources
from read_twice.training.corpus import texts

UNDER_GRAMMAR = Serving(grammar=True, tool_choice="required")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    take_trainer_flags(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder, or one to resume")
    parser.add_argument("--text", nargs="+", help="English prose, from which the words of the records are drawn")
    parser.add_argument("--data", nargs="+", help="tool calls. With them, `tools study` follows on the new GatedSSM")
    add_bfcl_argument(parser, "--bfcl")
    add_encoding_argument(parser)
    parser.add_argument(
        "--development", action="store_true", help="ask about the other half of the real records, to choose settings"
    )
    parser.add_argument("--only", nargs="+", metavar="RUN", help="do these runs and no report, to share out the work")
    add_preset_arguments(parser)


def run(args: argparse.Namespace) -> None:
    recipes = presets_of(args, RECIPE)
    if args.show:
        return print(*described(next(iter(recipes.values()))), sep="\n")
    require(args.text, "Name some English prose with --text. A megabyte or more is best.")
    for folder, recipe in recipes.items():
        require_claimable(folder)
        require(set(args.only or ()) <= set(run_names(recipe)), f"--only takes: {', '.join(run_names(recipe))}.")
    require(args.data or not args.bfcl, "--bfcl is for the tool study. Give --data too.")
    for module in ("matplotlib", "bm25s"):
        needs(module)
    trainings = study_trainings(args)
    state = processes()
    splits = read_splits(args.bfcl) if args.data else {}  # so that bad files are refused before hours of training
    if args.data:
        usable_turns(Sources(args.data, args.encoding), None, reports=False)
    lexicon = Lexicon(texts(Sources(args.text, args.encoding).records(["text"]), "text"))
    for folder, recipe in recipes.items():
        report = RecordStudy(folder, recipe, lexicon, trainings, args.development).run(args.only)
        if state.is_main_process:
            print(f"\n{report}\nWrote {folder}")
        if args.data and args.only is None:
            gated = str(folder / "shipped" / "gated-ssm" / "model")
            sweep = replace(RECIPES["small"]["gates"], gated=gated, data=args.data)
            run_parts(folder, {"gates": sweep}, splits, args.encoding, trainings, serving=UNDER_GRAMMAR)
