"""Measure any causal language model's recall, on the JRT paper's suite or on your own questions."""

import argparse
from pathlib import Path

from read_twice.cli.options import (
    add_encoding_argument,
    add_model_arguments,
    add_selection_arguments,
    names_embedder,
    open_study_model,
    positive,
)
from read_twice.conversion.loading import load_model
from read_twice.studies.recall.prompts import WAYS
from read_twice.studies.recall.run import RecallRun
from read_twice.studies.recall.suite import ANSWER_LENGTH, TASK_NAMES
from read_twice.studies.selection.methods import METHODS
from read_twice.studies.selection.run import SelectionRun
from read_twice.support.checks import require
from read_twice.support.dependencies import needs
from read_twice.support.settings import require_claimable
from read_twice.text.questions import Question, read_questions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder, or one to resume")
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--tasks", nargs="+", type=str.lower, choices=TASK_NAMES, help="default: the paper's nine")
    data.add_argument("--data", nargs="+", metavar="FILE", help="records of context, question and answers")
    add_encoding_argument(parser)
    parser.add_argument("--prompts", nargs="+", choices=WAYS, help="default: default jrt")
    cut = parser.add_mutually_exclusive_group()
    cut.add_argument("--context-length", type=positive, metavar="N", help="cut each document around its answer")
    cut.add_argument("--distance", type=positive, metavar="N", help="--data: join passages to N tokens past the answer")
    parser.add_argument("--no-chat", action="store_true", help="--data: leave out the tokenizer's chat template")
    parser.add_argument("--window-only", action="store_true", help="a distilled model: measure its control instead")
    parser.add_argument("--limit", type=positive, metavar="N", help="evenly spaced questions of each task")
    parser.add_argument("--batch-size", type=positive, default=8, help="default: 8")
    long = parser.add_argument_group(
        "long documents from the passages of --data, for a converted model or with --slots"
    )
    long.add_argument("--joined", action="store_true", help="all of a file's passages, or --context-length of them")
    long.add_argument("--facts", type=positive, nargs="+", default=[], metavar="N", help="keyed facts in N tokens")
    long.add_argument("--chains", type=positive, nargs="+", default=[], metavar="N", help="questions of two steps")
    long.add_argument("--methods", nargs="+", choices=METHODS, help="default: all that can run")
    long.add_argument("--full-model", metavar="TEACHER", help="the teacher, for the methods passage and everything")
    long.add_argument("--skip", type=positive, default=0, metavar="N", help="--joined: leave out the first N questions")
    add_selection_arguments(long)


def _run_on_long_documents(args: argparse.Namespace, files: dict[str, list[Question]]) -> str | None:
    require(files, "--joined, --facts and --chains need passages; give them with --data.")
    unfit = [name for name in ("prompts", "distance", "no_chat", "window_only") if getattr(args, name)]
    require(not unfit, f"--{''.join(unfit[:1]).replace('_', '-')} does not apply to long documents; drop it.")
    require(args.joined or not (args.skip or args.context_length), "--skip and --context-length need --joined here.")
    methods = args.methods or []
    require(set(methods) != {"everything"}, "The method everything needs another beside it; add selection.")
    for module in ("bm25s", "Stemmer"):
        needs(module)
    study = SelectionRun(
        methods=methods,
        own_questions=files,
        joined=args.joined,
        context_length=args.context_length,
        skip=args.skip,
        fact_lengths=args.facts,
        chain_lengths=args.chains,
        limit=args.limit,
        batch_size=args.batch_size,
        slots=args.slots,
        embedder=args.embedder,
    )
    model, tokenizer = open_study_model(args)
    teacher = load_model(args.full_model, dtype=model.dtype).to(model.device) if args.full_model else None
    return study.measure(args.out, model, tokenizer, teacher)


def _run_on_prompts(args: argparse.Namespace, files: dict[str, list[Question]]) -> str | None:
    require(
        not (args.methods or args.full_model or args.skip or args.slots or names_embedder(args)),
        "--methods, --full-model, --skip, --slots and --embedder need --joined, --facts or --chains.",
    )
    recall = RecallRun(
        ways=args.prompts or ["default", "jrt"],
        own_questions=files,
        columns=args.tasks,
        context_length=args.context_length,
        distance=args.distance,
        no_chat=args.no_chat,
        window_only=args.window_only,
        limit=args.limit,
        batch_size=args.batch_size,
    )
    model, tokenizer = open_study_model(args)
    return recall.measure(args.out, model, tokenizer)


def run(args: argparse.Namespace) -> None:
    require_claimable(args.out)
    require(args.data or not args.distance, "--distance joins your own passages; give them with --data.")
    require(
        args.context_length is None or args.context_length > ANSWER_LENGTH,
        f"--context-length must exceed the {ANSWER_LENGTH} tokens that are kept for the answer.",
    )
    needs("matplotlib")
    files = {Path(name).name: read_questions(name, args.encoding) for name in args.data or ()}
    require(len(files) == len(args.data or ()), "Two files of --data have the same name; rename one.")
    is_long = args.joined or args.facts or args.chains
    report = _run_on_long_documents(args, files) if is_long else _run_on_prompts(args, files)
    if report is not None:
        print(f"\n{report}\nWrote {args.out}")
