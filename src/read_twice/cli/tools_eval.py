"""Measure any causal language model's accuracy and hallucination as its pool of tools grows."""

import argparse
import math
from pathlib import Path

from accelerate import PartialState

from read_twice.cli.options import (
    add_bfcl_argument,
    add_encoding_argument,
    add_model_arguments,
    add_tool_prompt_arguments,
    open_study_model,
    positive,
)
from read_twice.cli.serving_flags import add_serving_arguments, serving_of
from read_twice.modeling_gated_ssm.scaling import scale_decay
from read_twice.studies.runner import processes
from read_twice.studies.tools.bfcl import CATEGORIES, UNPINNED, Entry, read_entries
from read_twice.studies.tools.conversations import held_out_entries
from read_twice.studies.tools.evaluation import Evaluation
from read_twice.studies.tools.pools import ORDERS, Retrieval
from read_twice.studies.tools.report import OWN_TOOLS, write_report
from read_twice.support.checks import require
from read_twice.support.dependencies import needs
from read_twice.support.settings import require_claimable
from read_twice.text.records import Sources
from read_twice.tools.prompts import Prompting, recorded_style, usual_style


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_bfcl_argument(parser, "--data")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder, or one to resume")
    asked = parser.add_mutually_exclusive_group()
    asked.add_argument("--categories", nargs="+", choices=CATEGORIES + UNPINNED, help="default: the first")
    asked.add_argument("--held-out", nargs="+", metavar="FILE", help="your own calls, in any format of `tools sft`")
    add_encoding_argument(parser)
    pools = parser.add_mutually_exclusive_group()
    pools.add_argument("--pool-sizes", type=positive, nargs="+", default=[2, 4, 8], metavar="K", help="default: 2 4 8")
    pools.add_argument("--as-offered", action="store_true", help="no pools: each question's own tools, as BFCL scores")
    parser.add_argument("--order", choices=ORDERS, default=ORDERS[0], help="of a pool (default: best_first)")
    parser.add_argument("--beta", type=float, help="retrieve imperfectly: 0 is random, and large values are BM25")
    parser.add_argument("--seed", type=int, default=0, help="of the pools (default: 0)")
    add_tool_prompt_arguments(parser)
    parser.add_argument("--limit", type=positive, metavar="N", help="evenly spaced questions of each category")
    parser.add_argument("--batch-size", type=positive, default=8, help="default: 8")
    parser.add_argument("--max-new-tokens", type=positive, default=256, help="default: 256")
    parser.add_argument("--decay-scale", type=float, metavar="S", help="scale the gates' decay first")
    add_serving_arguments(parser)


def _splits(args: argparse.Namespace) -> dict[str, list[Entry]]:
    if args.held_out is None:
        return {name: read_entries(name, args.data) for name in sorted(set(args.categories or CATEGORIES[:1]))}
    require(args.data is None, "--held-out takes the place of BFCL's questions. Drop --data.")
    return {"held out": held_out_entries(Sources(args.held_out, args.encoding), processes(args.device).is_main_process)}


def run(args: argparse.Namespace) -> None:
    require_claimable(args.out)
    require(args.beta is None or 0 <= args.beta < math.inf, f"--beta must be a number of at least 0, not {args.beta}.")
    retrieval = Retrieval(args.order, args.beta, args.seed)
    serving = serving_of(args)
    require(
        not args.as_offered or retrieval == Retrieval(), "--as-offered has no pools. Drop --order, --beta and --seed."
    )
    for module in ("bm25s", "matplotlib"):
        needs(module)
    splits = _splits(args)
    model, tokenizer = open_study_model(args)
    if args.decay_scale is not None:
        scale_decay(model, args.decay_scale)
    usual = recorded_style(args.out) or usual_style(tokenizer)
    style = args.style or usual.style
    repeats = args.repeats or usual.repeats
    if not args.style and PartialState().is_main_process:
        print(f"Showing the tools in the style {style}.")
    evaluation = Evaluation(retrieval, Prompting(style, repeats), max_new_tokens=args.max_new_tokens, serving=serving)
    sizes = [OWN_TOOLS] if args.as_offered else args.pool_sizes
    results = evaluation.run(args.out, model, tokenizer, splits, sizes, args.limit, args.batch_size)
    if PartialState().is_main_process:
        report = write_report(args.out, results, args.beta is not None or args.select)
        print(f"\n{report}\nWrote {args.out}")
