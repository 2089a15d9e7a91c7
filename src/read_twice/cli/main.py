"""Parses the command line, and turns errors that a user can cure into one line."""

import argparse
import os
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
    train_examples,
)
from read_twice.cli.options import add_commands
from read_twice.kernels.dispatch import BackendError
from read_twice.support.files import is_disk_full

DISK_IS_FULL = "The disk is full. Free some space or write elsewhere, and run this again."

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
    "train-examples": train_examples,
    "lm-eval": harness,
    "serve": serve,
    "info": info,
}


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("read-twice", description="Recurrent language models that recall what they read.")
    parser.add_argument("--version", action="version", version=f"read-twice {__version__}")
    add_commands(parser, "command", COMMANDS)
    args, unknown = parser.parse_known_args(argv)
    if unknown and "other_flags" not in args:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.other_flags = unknown
    return args


def _drop_unwritable_output() -> None:
    """Python would try to write it once more on its way out, and print that failure too."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        args = _parse(argv)
        try:
            COMMANDS[args.command].run(args)
            sys.stdout.flush()
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # as after `| head`
            _drop_unwritable_output()
            return 141
        except Exception as error:
            is_full = is_disk_full(error)
            if not (is_full or isinstance(error, ValueError | OSError | BackendError)):
                raise
            _drop_unwritable_output()
            print(f"read-twice {args.command}: error: {DISK_IS_FULL if is_full else error}", file=sys.stderr)
            return 1
    return 0
