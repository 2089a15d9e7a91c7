"""Run lm-evaluation-harness's own command, with `--model read-twice` known to it."""

import argparse
import importlib
import sys

from read_twice.cli.options import pass_on_flags
from read_twice.support.dependencies import needs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass_on_flags(parser, "All other arguments go to the harness, such as --model_args and --tasks.")


def run(args: argparse.Namespace) -> None:
    command = needs("lm_eval.__main__", "lm-eval")
    importlib.import_module("read_twice.studies.harness")
    sys.argv = ["read-twice lm-eval", *args.other_flags]  # it takes no arguments of its own
    command.cli_evaluate()
