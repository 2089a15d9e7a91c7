"""Fine-tune any causal language model on tool calls, in the prompts that `tools eval` uses."""

import argparse
import itertools
from typing import Any

from read_twice.cli.options import add_bfcl_argument, add_tool_prompt_arguments, positive
from read_twice.cli.training import (
    add_training_arguments,
    gate_callbacks,
    records,
    train,
    training_arguments,
    with_lora,
)
from read_twice.configuration.base import RecurrentConfig, require
from read_twice.conversion.loading import load_model, load_tokenizer
from read_twice.studies.tools.bfcl import CATEGORIES, read_entries
from read_twice.studies.tools.conversations import read_turns
from read_twice.studies.tools.prompts import Prompting
from read_twice.studies.tools.training_set import Overlap, training_set
from read_twice.training.collators import DataCollatorForSFT
from read_twice.training.corpus import TokenizedSet


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or hub id")
    add_training_arguments(parser)
    add_bfcl_argument(parser, "--bfcl")
    parser.add_argument("--tokenizer", help="a folder or hub id, if the model has no tokenizer of its own")
    add_tool_prompt_arguments(parser)
    parser.add_argument("--max-tools", type=positive, default=24, help="in a pool (default: 24)")
    parser.add_argument("--max-length", type=positive, default=8192, help="longer ones are left out (default: 8192)")
    parser.add_argument("--max-records", type=positive, metavar="N", help="read only the first of the data")
    parser.add_argument("--lora", type=positive, metavar="RANK", help="train a LoRA adapter on every projection")


def run(args: argparse.Namespace) -> None:
    training = training_arguments(args, **{"learning_rate": 2e-4} if args.lora else {})
    overlap = Overlap([entry for category in CATEGORIES for entry in read_entries(category, args.bfcl)])
    model = load_model(args.model, dtype="float32").requires_grad_(True)
    tokenizer = load_tokenizer(args.model, model.config, args.tokenizer)
    is_ours, prompting = isinstance(model.config, RecurrentConfig), Prompting(args.style, args.repeats)
    require(tokenizer.eos_token_id is not None, "The tokenizer has no `eos_token` to end an answer with; give it one.")
    require(is_ours or not args.packing, "--packing needs a JRT or GatedSSM model.")

    def examples(held_out: bool) -> TokenizedSet:
        turns, listed = read_turns(itertools.islice(records(args, ("messages", "query"), held_out), args.max_records))
        limits = args.max_tools, args.max_length
        kept, dropped = training_set(turns, listed, overlap, tokenizer, prompting, *limits, training.seed)
        for reason, count in dropped.most_common() if training.should_log else ():
            print(f"Dropped {count:,} of {len(turns):,} turns, for {reason}.")
        return kept

    collator = DataCollatorForSFT(tokenizer, args.packing)

    def without_prefix(features: Any) -> dict[str, Any]:
        return {name: column for name, column in collator(features).items() if name != "prefix_mask"}

    callbacks = gate_callbacks(args, model)
    model = with_lora(model, args.lora, target_modules="all-linear")
    train(
        args,
        training,
        callbacks,
        model=model,
        processing_class=tokenizer,
        data_collator=collator if is_ours else without_prefix,
        train_dataset=examples(held_out=False),
        eval_dataset=examples(held_out=True) if args.eval_data else None,
    )
