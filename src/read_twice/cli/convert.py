"""Put a published model on our kernels, quantise it, merge an adapter, or write its family's own format again."""

import argparse

from read_twice.cli.options import DTYPES, add_trust_argument, positive
from read_twice.conversion.convert import TARGETS, convert
from read_twice.conversion.quantize import BITS
from read_twice.conversion.teacher import PRESETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a model or an adapter, as a folder or hub id")
    parser.add_argument("destination", metavar="DST", help="a folder that is new or empty")
    parser.add_argument("--to", choices=TARGETS, default=TARGETS[0], help="or the model_type of the model's own family")
    parser.add_argument(
        "--transformers-only", action="store_true", help="with --to: even if llama.cpp or vLLM would compute otherwise"
    )
    add_trust_argument(parser)
    parser.add_argument("--tokenizer", help="a folder or hub id (default: the source's, or the one its format uses)")
    parser.add_argument(
        "--dtype", choices=DTYPES, default="auto", help="default: as stored; float32 for an adapter or --quantize"
    )
    parser.add_argument(
        "--slots",
        type=positive,
        metavar="N",
        help="the default --slots of ask and serve (default: 1024 for a Transformer)",
    )
    parser.add_argument("--quantize", choices=BITS, help="store the weights as integers, which is faster on a CPU")
    parser.add_argument("--preset", choices=PRESETS, help="write this ready distilled model of SmolLM2-135M-Instruct")
    parser.add_argument(
        "--decay-scale", type=float, metavar="S", help="scale the gates' decay; below 1 forgets more slowly"
    )
    parser.add_argument(
        "--calibration", nargs="+", metavar="PATH", help="text to round int4 on, or none (default: the model's own)"
    )
    parser.add_argument("--window-dtype", choices=["bfloat16"], help="halves attention's keys and values")


def run(args: argparse.Namespace) -> None:
    convert(
        args.source,
        args.destination,
        args.to,
        args.tokenizer,
        args.dtype,
        args.preset,
        args.slots,
        args.quantize,
        args.decay_scale,
        args.calibration,
        args.window_dtype,
        args.transformers_only,
        args.trust_remote_code,
    )
    print(f"Wrote {args.destination}")
