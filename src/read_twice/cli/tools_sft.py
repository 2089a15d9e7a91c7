"""Fine-tune any causal language model on tool calls, in the prompts that `tools eval` uses."""

import argparse
from dataclasses import replace

from read_twice.cli.options import add_bfcl_argument, add_tool_prompt_arguments, add_trust_argument, positive
from read_twice.cli.training import add_training_arguments, parse_trainer_flags, training_job
from read_twice.conversion.loading import load_model, load_tokenizer
from read_twice.studies.tools.bfcl import CATEGORIES, read_entries
from read_twice.studies.tools.fine_tuning import fine_tune_on_calls
from read_twice.studies.tools.overlap import Overlap
from read_twice.studies.tools.pools import ORDERS
from read_twice.studies.tools.training_set import Sampling
from read_twice.support.checks import require
from read_twice.text.templates import set_chat_template
from read_twice.tools.prompts import BRIEF, PAPER, Prompting, recorded_style, usual_style


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or hub id")
    add_training_arguments(parser)
    add_bfcl_argument(parser, "--bfcl")
    add_trust_argument(parser)
    parser.add_argument("--tokenizer", help="a folder or hub id, if the model has no tokenizer of its own")
    add_tool_prompt_arguments(parser)
    parser.add_argument("--max-tools", type=positive, default=24, help="in a pool (default: 24)")
    parser.add_argument("--order", choices=ORDERS, help="retrieve pools by BM25 (default: random tools, shuffled)")
    parser.add_argument("--single-calls", action="store_true", help="keep only the turns that make one call")
    parser.add_argument("--renamed", type=float, default=0.0, metavar="SHARE", help="of pools that get new names")
    parser.add_argument("--max-length", type=positive, default=8192, help="longer ones are left out (default: 8192)")
    parser.add_argument("--max-records", type=positive, metavar="N", help="read only the first of the data")
    parser.add_argument("--lora", type=positive, metavar="RANK", help="train a LoRA adapter on every projection")
    parser.add_argument("--train-gates", action="store_true", help="train the gates beside the adapter")
    parser.add_argument("--chat-template", metavar="CHOICE", help="with-tools, plain or a Jinja file, as in `sft`")


def _resumed_prompting(args: argparse.Namespace) -> Prompting | None:
    return recorded_style(parse_trainer_flags(args, args.output_dir).resume_from_checkpoint or args.output_dir)


def run(args: argparse.Namespace) -> None:
    require(0 <= args.renamed <= 1, f"--renamed must be a share from 0 to 1, not {args.renamed}.")
    if (resumed := _resumed_prompting(args)) is not None:
        args.style = args.style or resumed.style
        args.repeats = args.repeats or resumed.repeats
    job = training_job(args, **{"learning_rate": 2e-4} if args.lora else {})
    overlap = Overlap([entry for category in CATEGORIES for entry in read_entries(category, args.bfcl)])
    model = load_model(
        args.model, keep_adapter=bool(args.lora), dtype="float32", trust_remote_code=args.trust_remote_code
    )
    tokenizer = load_tokenizer(args.model, model.config, args.tokenizer)
    if args.chat_template is not None:
        set_chat_template(tokenizer, args.chat_template)
    usual = Prompting(PAPER) if job.checkpoint else usual_style(tokenizer, ours=BRIEF)
    prompting = Prompting(args.style or usual.style, args.repeats or usual.repeats)
    job = replace(job, flags={**(job.flags or {}), "--style": prompting.style, "--repeats": prompting.repeats})
    sampling = Sampling(prompting, args.max_tools, args.max_length, args.order, args.single_calls, args.renamed)
    fine_tune_on_calls(
        model,
        tokenizer,
        job,
        sampling=sampling,
        overlap=overlap,
        max_records=args.max_records,
        lora_rank=args.lora,
        train_gates=args.train_gates,
    )
