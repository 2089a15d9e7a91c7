"""Score, evaluate and fine-tune tool calling on BFCL."""

import argparse

from read_twice.cli import tools_eval, tools_score, tools_sft

COMMANDS = {"score": tools_score, "eval": tools_eval, "sft": tools_sft}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="task", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))


def run(args: argparse.Namespace) -> None:
    args.command += f" {args.task}"
    COMMANDS[args.task].run(args)
