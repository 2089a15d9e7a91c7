"""Train a Llama, Mistral or Qwen into a distilled model, whose state has a fixed size."""

import argparse
import math
from pathlib import Path

from transformers import TrainingArguments

from read_twice.cli.options import add_encoding_argument, positive
from read_twice.cli.training import parse_trainer_flags, take_trainer_flags
from read_twice.conversion.distill.pipeline import Distillation, Recipe
from read_twice.conversion.teacher import PRESETS
from read_twice.studies.distillation import ReportPlan, distill_and_report
from read_twice.support.checks import require
from read_twice.support.files import require_free, require_output_folder
from read_twice.text.records import Sources
from read_twice.training.corpus import documents_in

MAX_LENGTH = 2**16  # of an example, or a distance


def _minutes(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, not {text!r}")
    return value


def _band(text: str) -> tuple[int, int]:
    distance, _, count = text.partition(":")
    return positive(distance), positive(count or "100")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    take_trainer_flags(parser)
    parser.add_argument("teacher", metavar="TEACHER", help="a model or an adapter, as a folder or hub id")
    parser.add_argument("destination", metavar="DST", help="a folder that is new or empty")
    parser.add_argument("--data", required=True, nargs="+", help="text: files, or hub data sets as ID or ID:CONFIG")
    parser.add_argument("--split", default="train", help="of a hub data set (default: train)")
    parser.add_argument("--text-column", default="text", type=str.lower, help="default: text")
    add_encoding_argument(parser)
    parser.add_argument("--tokenizer", help="a folder or hub id, if the teacher has no tokenizer of its own")
    parser.add_argument("--preset", choices=PRESETS, default="faithful", help="default: faithful")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--minutes", type=_minutes, default=30.0, help="of training, before the report (default: 30)")
    budget.add_argument("--tokens", type=positive, help="of training, instead of a time")
    parser.add_argument("--length", type=positive, default=800, help="typical tokens in an example (default: 800)")
    parser.add_argument("--recall-layers", type=int, nargs="+", metavar="N", help="counted from 0; skips the search")
    parser.add_argument("--resume", action="store_true", help="continue the run in DST")
    report = parser.add_argument_group("the report, by default on the last twentieth of --data, which is held out")
    report.add_argument("--eval-text", metavar="FILE", help="for perplexity")
    report.add_argument(
        "--eval-stretches", type=positive, default=16, metavar="N", help="of 2,048 tokens (default: 16)"
    )
    report.add_argument("--eval-questions", metavar="FILE", help="records of context, question and answers")
    report.add_argument(
        "--eval-distances", type=_band, nargs="+", default=[(48, 100), (448, 100)], metavar="TOKENS:COUNT",
        help="how far back the answers lie, and how many questions to ask there (default: 48:100 448:100)",
    )  # fmt: skip


def _training_arguments(args: argparse.Namespace, folder: Path) -> TrainingArguments:
    training = parse_trainer_flags(
        args, folder, learning_rate=8e-4, per_device_train_batch_size=1, save_strategy="no", save_total_limit=2,
        train_sampling_strategy="sequential", remove_unused_columns=False, dataloader_pin_memory=False,
    )  # fmt: skip
    require(not training.gradient_checkpointing, "Drop --gradient_checkpointing; lower --length to save memory.")
    require(training.max_steps < 0, "Give the budget as --minutes or --tokens, not as --max_steps.")
    require(not training.resume_from_checkpoint, "Pass --resume instead of --resume_from_checkpoint.")
    training._n_gpu = min(1, training.n_gpu)  # several cards need `accelerate launch`
    return training


def run(args: argparse.Namespace) -> None:
    destination = Path(args.destination)
    preset = PRESETS[args.preset]
    counts = dict(args.eval_distances)
    work = destination / "distillation"
    require(preset.window * 2 <= args.length, f"--length must be at least {preset.window * 2}, twice the window.")
    require(max(args.length, *counts) <= MAX_LENGTH, f"--length and --eval-distances must be at most {MAX_LENGTH:,}.")
    require_output_folder(destination)
    if not (args.resume and work.exists()):
        require_free(destination, "pass --resume to continue the run in it" if work.exists() else "empty it")
    training = _training_arguments(args, work)
    recipe = Recipe(
        preset=args.preset,
        minutes=args.minutes,
        tokens=args.tokens,
        length=args.length,
        recall_layers=args.recall_layers,
        trainer_flags=args.other_flags,
    )
    documents = documents_in(Sources(args.data, args.encoding, args.split), args.text_column)
    eval_text = documents_in(Sources([args.eval_text], args.encoding), args.text_column) if args.eval_text else None
    plan = ReportPlan(args.eval_stretches, counts, eval_text, args.eval_questions, args.encoding)

    distillation = Distillation(args.teacher, documents, recipe, training, args.tokenizer)
    report = distill_and_report(distillation, plan, destination)
    if training.distributed_state.is_main_process:
        print(f"\n{report}\nWrote {destination}")
