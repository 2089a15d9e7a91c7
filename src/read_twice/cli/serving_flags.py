"""The flags with which `tools eval` and `tools study` leave the paper's setting for that of `Toolbox`."""

import argparse

from read_twice.cli.options import add_selection_arguments, names_embedder
from read_twice.studies.tools.evaluation import Serving
from read_twice.support.checks import require
from read_twice.tools.caller import AUTO, REQUIRED


def add_serving_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as Toolbox and the server call tools")
    group.add_argument("--select", action="store_true", help="show only the tools of a pool that the request picks")
    add_selection_arguments(group)
    group.add_argument("--grammar", action="store_true", help="hold each call to its schema")
    group.add_argument("--tool-choice", choices=(AUTO, REQUIRED), default=AUTO, help="required needs --grammar")


def serving_of(args: argparse.Namespace) -> Serving | None:
    require(args.select or not (args.slots or names_embedder(args)), "--slots and --embedder need --select.")
    require(args.grammar or args.tool_choice == AUTO, "Only a grammar can require a call. Add --grammar.")
    if not (args.select or args.grammar):
        return None
    return Serving(args.grammar, args.tool_choice, args.select, args.slots, args.embedder if args.select else None)
