"""Answer a question about a document, reading it twice."""

import argparse

from transformers import TextStreamer

from read_twice.cli.options import add_encoding_argument, add_model_arguments, open_model, positive, read_text
from read_twice.prompting.layouts import LAYOUTS
from read_twice.prompting.prompt import jrt_prompt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--context", required=True, metavar="FILE", help="a text file, or - for standard input")
    parser.add_argument("--question", required=True, metavar="TEXT")
    add_encoding_argument(parser)
    parser.add_argument("--repeats", type=positive, default=2, help="times the document is read (default: 2)")
    parser.add_argument("--layout", choices=LAYOUTS, default=LAYOUTS[0])
    parser.add_argument("--cue", metavar="TEXT", help="the start of the answer, for a base model to complete")
    parser.add_argument("--max-length", type=positive, help="cut the document so that the prompt has this many tokens")
    parser.add_argument("--max-new-tokens", type=positive, default=128, help="default: 128")


def run(args: argparse.Namespace) -> None:
    document = read_text(args.context, args.encoding)
    model, tokenizer = open_model(args)
    inputs = jrt_prompt(
        tokenizer, document, args.question, args.repeats, layout=args.layout, cue=args.cue, max_length=args.max_length
    )
    length, limit = inputs["input_ids"].shape[1], getattr(model.config, "max_position_embeddings", None)
    if limit is not None and length + args.max_new_tokens > limit:
        raise ValueError(
            f"The prompt has {length} tokens and the answer up to {args.max_new_tokens}, but {args.model} reads at "
            f"most {limit}. Lower --repeats or --max-new-tokens, or cut the document with --max-length."
        )
    model.generate(
        **inputs.to(model.device),
        max_new_tokens=args.max_new_tokens,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )
