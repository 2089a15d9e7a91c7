"""Show how many tokens each head of a Mamba-2 or Gated DeltaNet layer remembers on a text."""

import argparse
from pathlib import Path

from read_twice.cli.options import add_encoding_argument, add_model_arguments, open_model, positive, read_text
from read_twice.studies.gate_report import show_memory
from read_twice.support.checks import require
from read_twice.support.dependencies import needs
from read_twice.support.files import require_new_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--text", required=True, metavar="FILE", help="a text file, or - for standard input")
    add_encoding_argument(parser)
    parser.add_argument("--max-tokens", type=positive, default=8192, help="read from its start (default: 8192)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the heat map, as .png, .svg or .pdf")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also draw the text, each token shaded by how much is left at the end"
    )
    parser.add_argument("--layers", type=int, nargs="+", metavar="N", help="those that --html averages (default: all)")


def run(args: argparse.Namespace) -> None:
    if args.plot:
        require(args.plot.suffix.lower() in (".png", ".svg", ".pdf"), "--plot must end in .png, .svg or .pdf.")
        needs("matplotlib")
        require_new_file(args.plot)
    require(args.html or not args.layers, "--layers is for --html. Drop it.")
    if args.html:
        require_new_file(args.html)
    text = read_text(args.text, args.encoding)
    model, tokenizer = open_model(args)
    show_memory(model, tokenizer, text, args.max_tokens, args.plot, args.html, args.layers)
