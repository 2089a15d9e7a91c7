"""Put a Llama, Mistral or Qwen on our kernels, merge an adapter, or rewrite an official JRT, Based or Mamba-2."""

import argparse

from read_twice.cli.options import DTYPES, positive
from read_twice.conversion.convert import TARGETS, convert
from read_twice.conversion.quantize import BITS
from read_twice.conversion.teacher import PRESETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a model or an adapter, as a folder or hub id")
    parser.add_argument("destination", metavar="DST", help="a folder that is new or empty")
    parser.add_argument("--to", choices=TARGETS, default=TARGETS[0], help="mamba2 is transformers' own format")
    parser.add_argument("--tokenizer", help="a folder or hub id (default: the source's, or the one its format uses)")
    parser.add_argument(
        "--dtype", choices=DTYPES, default="auto", help="default: as stored; float32 for an adapter or --quantize"
    )
    parser.add_argument(
        "--slots", type=positive, metavar="N", help="the default --slots of ask and serve (default: 1024)"
    )
    parser.add_argument("--quantize", choices=BITS, help="store the weights as integers, which is faster on a CPU")
    parser.add_argument("--preset", choices=PRESETS, help="write this ready distilled model of SmolLM2-135M-Instruct")
    parser.add_argument(
        "--decay-scale", type=float, metavar="S", help="scale the gates' decay; below 1 forgets more slowly"
    )
    parser.add_argument(
        "--calibration", nargs="+", metavar="PATH", help="text to round int4 on, or none (default: the model's own)"
    )
    parser.add_argument("--window-dtype", choices=["bfloat16"], help="halves a converted model's keys and values")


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
    )
    print(f"Wrote {args.destination}")
