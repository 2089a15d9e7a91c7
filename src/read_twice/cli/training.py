"""What the training commands share: data flags, Trainer's flags, and a run that resumes."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import HfArgumentParser, TrainingArguments, set_seed

from read_twice.cli.options import add_encoding_argument, pass_on_flags
from read_twice.conversion.migrate import require_resumable
from read_twice.studies.trainings import Trainings
from read_twice.support.checks import require
from read_twice.support.files import require_output_folder
from read_twice.text.records import Sources
from read_twice.training.job import TrainingJob
from read_twice.training.resuming import checkpoint_to_resume

# Arguments that a resumed run may change: places, whose content is compared instead, and what is only scored.
FREE_ARGUMENTS = {
    "model", "tokenizer", "data", "split", "encoding", "bfcl", "eval_data", "eval_split", "output_dir", "resume",
    "other_flags", "command", "task", "trust_remote_code",
}  # fmt: skip
SETTLED_LATER = {"prefix_share"}  # its default depends on the run that is resumed, so the command records it


def take_trainer_flags(parser: argparse.ArgumentParser) -> None:
    pass_on_flags(
        parser, "Every flag of transformers' TrainingArguments works too, such as --learning_rate and --seed."
    )


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    take_trainer_flags(parser)
    parser.add_argument("--data", required=True, nargs="+", help="files, or hub data sets as ID or ID:CONFIG")
    parser.add_argument("--eval-data", nargs="+", help="likewise, scored when training ends")
    parser.add_argument("--split", default="train", help="of a hub data set (default: train)")
    parser.add_argument("--eval-split", default="validation", help="default: validation")
    add_encoding_argument(parser)
    parser.add_argument("--output_dir", "--output-dir", required=True, help="a folder that is new or empty")
    parser.add_argument("--resume", action="store_true", help="continue from the last whole checkpoint in that folder")
    parser.add_argument("--packing", action="store_true", help="join each batch into one row instead of padding it")
    parser.add_argument("--decay-scale", type=float, metavar="S", help="scale the gates' decay before training")
    parser.add_argument(
        "--decay-schedule", type=float, nargs=2, metavar=("START", "END"), help="move that scale during training"
    )


def parse_trainer_flags(args: argparse.Namespace, folder: str | Path, **defaults: Any) -> TrainingArguments:
    parser = HfArgumentParser(TrainingArguments, prog=f"read-twice {args.command}", usage=argparse.SUPPRESS)
    on_cpu = not torch.accelerator.is_available()
    parser.set_defaults(**{"logging_steps": 10, "use_cpu": on_cpu, "ddp_find_unused_parameters": False} | defaults)
    (training,) = parser.parse_args_into_dataclasses(["--output_dir", str(folder), *args.other_flags])
    return training


def study_trainings(args: argparse.Namespace) -> Trainings:
    """Returns a study's runs under the user's Trainer flags. Unknown flags are refused here, before any work."""
    training = parse_trainer_flags(args, args.out)
    require(not training.resume_from_checkpoint, "A study resumes by itself; drop --resume_from_checkpoint.")
    return Trainings(partial(parse_trainer_flags, args), args.other_flags)


def _own_flags(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(args).items() if name not in FREE_ARGUMENTS | SETTLED_LATER}
    flags = {f"--{name.replace('_', '-')}": value for name, value in given.items()}
    if "--set" in flags:
        flags["--set"] = dict(flags["--set"])
    return {"the command": args.command} | flags


def training_job(args: argparse.Namespace, **defaults: Any) -> TrainingJob:
    """Gathers the shared flags and Trainer's, checks that the run would overwrite nothing, and sets the seed."""
    require_output_folder(args.output_dir)
    training = parse_trainer_flags(args, args.output_dir, **defaults)
    flags = _own_flags(args)
    checkpoint = checkpoint_to_resume(training, flags, args.resume)
    if checkpoint is not None:
        require_resumable(checkpoint)
    training.distributed_state.wait_for_everyone()  # so that no process fills the folder before all have looked
    set_seed(training.seed)
    return TrainingJob(
        training,
        data=Sources(args.data, args.encoding, args.split),
        held_out=Sources(args.eval_data, args.encoding, args.eval_split) if args.eval_data else None,
        checkpoint=checkpoint,
        packing=args.packing,
        decay_scale=args.decay_scale,
        decay_schedule=args.decay_schedule,
        flags=flags,
    )
