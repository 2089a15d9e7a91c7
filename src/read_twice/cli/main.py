"""Parses the command line, and turns errors that a user can cure into one line."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from read_twice import __version__
from read_twice.cli import (
    ask,
    convert,
    distill,
    experiment,
    gates,
    harness,
    info,
    perplexity,
    pretrain,
    recall,
    serve,
    sft,
    tools,
)
from read_twice.cli.options import add_commands
from read_twice.kernels.dispatch import BackendError

COMMANDS = {
    "ask": ask,
    "convert": convert,
    "distill": distill,
    "pretrain": pretrain,
    "sft": sft,
    "gates": gates,
    "tools": tools,
    "recall": recall,
    "perplexity": perplexity,
    "experiment": experiment,
    "lm-eval": harness,
    "serve": serve,
    "info": info,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("read-twice", description="Recurrent language models that recall what they read.")
    parser.add_argument("--version", action="version", version=f"read-twice {__version__}")
    add_commands(parser, "command", COMMANDS)
    args, unknown = parser.parse_known_args(argv)
    if unknown and "other_flags" not in args:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.other_flags = unknown
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            COMMANDS[args.command].run(args)
    except (ValueError, OSError, BackendError) as error:
        print(f"read-twice {args.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
