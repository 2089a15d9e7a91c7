"""Measure perplexity on rare bigrams that a text repeats, beside that on its other tokens."""

import argparse
from pathlib import Path

from read_twice.cli.options import add_encoding_argument, add_model_arguments, open_study_model, positive
from read_twice.studies.recall.perplexity import measure_perplexity
from read_twice.support.checks import require
from read_twice.support.dependencies import needs
from read_twice.support.settings import require_claimable
from read_twice.text.records import Sources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--data", required=True, nargs="+", metavar="FILE", help="the text to score")
    parser.add_argument("--train-data", required=True, nargs="+", metavar="FILE", help="text to count bigrams in")
    add_encoding_argument(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder, or one to resume")
    parser.add_argument("--length", type=positive, default=2048, help="its second half is scored (default: 2048)")
    parser.add_argument(
        "--rare", type=positive, default=1000, metavar="N", help="a rare bigram's bound (default: 1000)"
    )
    parser.add_argument("--limit", type=positive, metavar="N", help="evenly spaced sequences")


def run(args: argparse.Namespace) -> None:
    require_claimable(args.out)
    require(args.length >= 4, "--length must be at least 4.")
    needs("matplotlib")
    model, tokenizer = open_study_model(args)
    report = measure_perplexity(
        args.out,
        model,
        tokenizer,
        data=Sources(args.data, args.encoding, "test"),
        train_data=Sources(args.train_data, args.encoding, "train"),
        length=args.length,
        rare=args.rare,
        limit=args.limit,
    )
    if report is not None:
        print(f"\n{report}\nWrote {args.out}")
