"""Scale a model's decay, fine-tune it beside baselines on tool calls, and measure all as the pool grows."""

import argparse
from pathlib import Path

from read_twice.cli.options import add_bfcl_argument, add_encoding_argument, positive
from read_twice.cli.preset_flags import add_preset_arguments, presets_of
from read_twice.cli.serving_flags import add_serving_arguments, serving_of
from read_twice.cli.training import study_trainings, take_trainer_flags
from read_twice.studies.presets import described
from read_twice.studies.tools.changes import Changes, chosen_parts
from read_twice.studies.tools.recipes import RECIPES
from read_twice.studies.tools.study import read_splits, run_parts
from read_twice.support.checks import require, require_positive
from read_twice.support.dependencies import needs
from read_twice.support.files import require_output_folder
from read_twice.tools.prompts import STYLES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    take_trainer_flags(parser)
    parser.add_argument("--model", help="a Mamba-2 or a hybrid to sweep in place of the recipe's models")
    parser.add_argument("--recipe", choices=RECIPES, default="small", help="default: small")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder, or one to resume")
    parser.add_argument(
        "--data", nargs="+", help="tool calls to train on (default, except for small: Nemotron Agentic)"
    )
    add_bfcl_argument(parser, "--bfcl")
    add_encoding_argument(parser)
    parser.add_argument("--part", choices=("gates", "lora"), help="default: all of the recipe's; with --model, gates")
    parser.add_argument("--baseline", nargs="+", metavar="MODEL", help="any causal LMs, in place of the recipe's")
    parser.add_argument("--decay-scales", type=float, nargs="+", metavar="S", help="1 is always among them")
    parser.add_argument("--pool-sizes", type=positive, nargs="+", metavar="K", help="default: the recipe's")
    parser.add_argument("--betas", type=float, nargs="*", metavar="B", help="of imperfect retrieval")
    parser.add_argument("--limit", type=positive, metavar="N", help="evenly spaced questions")
    parser.add_argument("--max-records", type=positive, metavar="N", help="read only the first of the data")
    parser.add_argument("--lora", type=positive, metavar="RANK", help="train adapters instead of all weights")
    parser.add_argument(
        "--style", choices=STYLES, help="for every model (default: as tuned, else its template, else the recipe's)"
    )
    parser.add_argument("--only", nargs="+", metavar="ARM", help="do these arms and no report, to share out the work")
    add_serving_arguments(parser)
    add_preset_arguments(parser)


def run(args: argparse.Namespace) -> None:
    require_output_folder(args.out)
    for scale in args.decay_scales or ():
        require_positive("--decay-scales", scale)
    require(all(0 <= beta < float("inf") for beta in args.betas or ()), "--betas must be numbers of at least 0.")
    changes = Changes(
        model=args.model,
        baselines=args.baseline,
        data=args.data,
        scales=args.decay_scales,
        pool_sizes=args.pool_sizes,
        betas=args.betas,
        limit=args.limit,
        max_records=args.max_records,
        lora=args.lora,
        style=args.style,
    )
    wanted = args.part or ("gates" if args.model else None)
    parts = chosen_parts(args.recipe, wanted, changes)
    by_part = {name: presets_of(args, part) for name, part in parts.items()}
    runs = {folder: {name: own[folder] for name, own in by_part.items()} for folder in next(iter(by_part.values()))}
    if args.show:
        for name, part in next(iter(runs.values())).items():
            print(f"# --part {name}", *described(part), sep="\n")
        return
    arms = [arm.name for own in runs.values() for part in own.values() for arm in part.arms]
    require(set(args.only or ()) <= set(arms), f"--only takes these arms: {', '.join(arms)}.")
    for module in ("bm25s", "matplotlib"):
        needs(module)
    trainings = study_trainings(args)
    splits = read_splits(args.bfcl)
    for folder, own in runs.items():
        run_parts(folder, own, splits, args.encoding, trainings, args.only, serving_of(args))
