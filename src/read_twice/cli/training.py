"""What the training commands share: data flags, Trainer's flags, and a run that resumes."""

import argparse
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import HfArgumentParser, Trainer, TrainerCallback, TrainingArguments, set_seed

from read_twice.cli.options import add_encoding_argument
from read_twice.configuration.base import require
from read_twice.core.files import require_free
from read_twice.training.callbacks import DecayScheduleCallback, MemoryLengthCallback
from read_twice.training.checkpoints import last_whole_checkpoint
from read_twice.training.records import read_records


def take_trainer_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Every flag of transformers' TrainingArguments works too, such as --learning_rate and --seed."
    parser.allow_abbrev = False
    parser.set_defaults(trainer_flags=[])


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
    parser.add_argument("--decay-scale", type=float, metavar="S", help="GatedSSM: scale the decay before training")
    parser.add_argument(
        "--decay-schedule", type=float, nargs=2, metavar=("START", "END"), help="GatedSSM: move the scale in training"
    )


def parse_trainer_flags(args: argparse.Namespace, folder: str | Path, **defaults: Any) -> TrainingArguments:
    parser = HfArgumentParser(TrainingArguments, prog=f"read-twice {args.command}", usage=argparse.SUPPRESS)
    on_cpu = not torch.accelerator.is_available()
    parser.set_defaults(logging_steps=10, use_cpu=on_cpu, ddp_find_unused_parameters=False, **defaults)
    (training,) = parser.parse_args_into_dataclasses(["--output_dir", str(folder), *args.trainer_flags])
    return training


def training_arguments(args: argparse.Namespace, **defaults: Any) -> TrainingArguments:
    """Parses Trainer's flags, and checks that the run would overwrite nothing."""
    training = parse_trainer_flags(args, args.output_dir, **defaults)
    if not (args.resume or training.resume_from_checkpoint):
        require_free(args.output_dir, "pass --resume to continue the run in it")
    training.distributed_state.wait_for_everyone()  # so that no process fills the folder before all have looked
    set_seed(training.seed)
    return training


def records(args: argparse.Namespace, columns: Sequence[str], held_out: bool = False) -> Iterator[tuple[str, Any]]:
    sources, split = (args.eval_data, args.eval_split) if held_out else (args.data, args.split)
    return itertools.chain.from_iterable(read_records(source, columns, args.encoding, split) for source in sources)


def gate_callbacks(args: argparse.Namespace, model: Any) -> list[TrainerCallback]:
    """Applies --decay-scale, and returns the callbacks of a GatedSSM."""
    asked = [value for value in (args.decay_scale, args.decay_schedule) if value is not None]
    if model.config.model_type != "gated_ssm":
        require(not asked, "--decay-scale and --decay-schedule need a GatedSSM (Mamba-2) model.")
        return []
    require(len(asked) < 2, "Pass --decay-scale or --decay-schedule, not both.")
    if args.decay_scale is not None:
        model.scale_decay(args.decay_scale)
    return [MemoryLengthCallback(), *([DecayScheduleCallback(*args.decay_schedule)] if args.decay_schedule else [])]


def with_lora(model: Any, rank: int | None, **options: Any) -> Any:
    if rank is None:
        return model
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, **options))


def train(
    args: argparse.Namespace, training: TrainingArguments, callbacks: list[TrainerCallback], **parts: Any
) -> None:
    folder = Path(args.output_dir)
    checkpoint = training.resume_from_checkpoint or (last_whole_checkpoint(folder) if args.resume else None)
    require(
        checkpoint or not any(folder.glob("*.safetensors")),
        f"{folder} holds a model but no checkpoint to resume from. Choose another --output_dir.",
    )
    trainer = Trainer(args=training, **parts)
    trainer.callback_handler.callbacks[:0] = callbacks  # ahead of TensorBoard and the like, which then get their values
    if trainer.is_world_process_zero():
        trainable = sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad)
        print(f"Training {trainable:,} parameters on {len(parts['train_dataset']):,} examples.", flush=True)
    trainer.save_metrics("train", trainer.train(checkpoint).metrics)
    if parts["eval_dataset"] is not None:
        metrics = trainer.evaluate()
        metrics["eval_perplexity"] = math.exp(min(metrics["eval_loss"], 700))
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)
    trainer.model.config.use_cache = True  # Trainer turns it off for training
    trainer.save_model()
    trainer.save_state()
    if trainer.is_world_process_zero():
        print(f"Wrote {folder}")
