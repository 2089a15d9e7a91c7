"""Score, evaluate, fine-tune and study tool calling on BFCL."""

import argparse

from read_twice.cli import tools_eval, tools_score, tools_sft, tools_study
from read_twice.cli.options import add_commands

COMMANDS = {"score": tools_score, "eval": tools_eval, "sft": tools_sft, "study": tools_study}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_commands(parser, "task", COMMANDS)


def run(args: argparse.Namespace) -> None:
    args.command += f" {args.task}"
    COMMANDS[args.task].run(args)
