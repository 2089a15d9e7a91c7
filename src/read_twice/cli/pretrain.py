"""Pretrain a JRT, Based, GatedSSM or Transformer on plain text."""

import argparse
from dataclasses import replace

from read_twice.cli.options import positive, setting
from read_twice.cli.training import add_training_arguments, training_job
from read_twice.configuration.base import has_encoder
from read_twice.conversion.loading import lineage, load_model, load_recurrent_model, load_tokenizer
from read_twice.support.checks import require
from read_twice.training.corpus import documents_in
from read_twice.training.pretraining import ARCHITECTURES, new_model, new_tokenizer, pretrain
from read_twice.training.resuming import decisive_flags, recorded_settings

SHARE_FLAG = "--prefix-share"
DEFAULT_SHARE = 0.125


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=f"{', '.join(ARCHITECTURES)}, or a checkpoint or adapter to train further")
    add_training_arguments(parser)
    parser.add_argument("--text-column", default="text", type=str.lower, help="default: text")
    parser.add_argument("--block-size", type=positive, default=512, help="tokens in a sequence (default: 512)")
    tokenizer = parser.add_mutually_exclusive_group()
    tokenizer.add_argument("--tokenizer", help="a folder or hub id (default: the checkpoint's, or GPT-2's)")
    tokenizer.add_argument("--train-tokenizer", type=positive, metavar="SIZE", help="train a BPE on the data instead")
    parser.add_argument(
        "--set", type=setting, nargs="+", action="extend", default=[], metavar="FIELD=VALUE",
        help="config fields of a new model (default: hidden_size=256 num_hidden_layers=6)",
    )  # fmt: skip
    parser.add_argument("--prefix-length", type=positive, help="JRT: a fixed prefix (default: drawn for each block)")
    parser.add_argument("--mlm-probability", type=float, default=0.15, help="JRT: masked share of it (default: 0.15)")
    parser.add_argument(
        SHARE_FLAG, type=float, metavar="SHARE",
        help=f"JRT: the share of blocks that have a prefix (default: {DEFAULT_SHARE}, or 1 with --prefix-length)",
    )  # fmt: skip
    parser.add_argument(
        "--muon", action="store_true", help="train the hidden matrices with Muon, and the rest with AdamW"
    )


def _prefix_share(args: argparse.Namespace, checkpoint: str | None) -> float:
    """A resumed run keeps its own. One that recorded none gave every block a prefix."""
    if checkpoint is not None:
        share = recorded_settings(checkpoint).get(SHARE_FLAG, 1.0)
        require(
            args.prefix_share in (None, share),
            f"{checkpoint} was trained with {SHARE_FLAG} {share}. Drop the flag to resume it. To train it further with "
            "another share, name its folder as the model, with a new --output_dir and without resuming.",
        )
        return share
    if args.prefix_share is not None:
        return args.prefix_share
    return 1.0 if args.prefix_length else DEFAULT_SHARE


def run(args: argparse.Namespace) -> None:
    require(args.block_size >= 4, "--block-size must be at least 4.")
    require(args.prefix_share is None or 0 < args.prefix_share <= 1, f"{SHARE_FLAG} must be above 0 and at most 1.")
    job = training_job(
        args, learning_rate=2e-3, lr_scheduler_type="cosine", warmup_steps=0.05, weight_decay=0.1, adam_beta2=0.95,
        num_train_epochs=1,
    )  # fmt: skip
    own = {"optim", "optim_args", "adam_beta1", "adam_beta2", "adam_epsilon"} & decisive_flags(args.other_flags).keys()
    require(not (args.muon and own), f"--muon has settings of its own. Drop --{min(own, default='')}.")
    prefix_share = _prefix_share(args, job.checkpoint)
    job = replace(job, flags={**(job.flags or {}), SHARE_FLAG: prefix_share})
    if args.model in ARCHITECTURES:
        tokenizer = new_tokenizer(documents_in(job.data, args.text_column), args.train_tokenizer, args.tokenizer)
        model = new_model(args.model, tokenizer, args.block_size, dict(args.set))
    else:
        require(not args.set and not args.train_tokenizer, "--set and --train-tokenizer are for a new model only.")
        is_a_llama = (lineage(args.model)[-1].read_json("config.json") or {}).get("model_type") == "llama"
        model = (load_model if is_a_llama else load_recurrent_model)(args.model, dtype="float32")
        tokenizer = load_tokenizer(args.model, model.config, args.tokenizer)
    has_prefixes = has_encoder(model.config) or args.prefix_length
    require(
        has_prefixes or args.prefix_share is None, f"This model has no encoder to read a prefix. Drop {SHARE_FLAG}."
    )
    pretrain(
        model,
        tokenizer,
        job,
        text_column=args.text_column,
        block_size=args.block_size,
        prefix_length=args.prefix_length,
        mlm_probability=args.mlm_probability,
        prefix_share=prefix_share,
        uses_muon=args.muon,
    )
