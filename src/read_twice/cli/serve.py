"""Serve a model through transformers' OpenAI-compatible server, and reuse what it has read."""

import argparse
import runpy
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from read_twice.cli.options import add_selection_arguments, pass_on_flags
from read_twice.conversion.adapters import is_adapter
from read_twice.conversion.convert import merged_copy
from read_twice.conversion.foreign import MODELS
from read_twice.conversion.source import Source
from read_twice.reader.index import EMBEDDER_NEEDS_SLOTS
from read_twice.server.fields import OUR_OPTIONS
from read_twice.server.settings import DEFAULT_CACHE_MIB, DEFAULT_MAX_TOKENS, ServerSettings, StartError
from read_twice.server.stand_in import standing_in
from read_twice.support.checks import require, require_integer
from read_twice.support.optional import needs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass_on_flags(parser, "Every flag of `transformers serve` works too, such as --device and --dtype.")
    parser.add_argument("model", help="a model or an adapter, as a folder or hub id")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")
    parser.add_argument(
        "--cache-mib",
        type=int,
        default=DEFAULT_CACHE_MIB,
        metavar="N",
        help=f"memory for the states and skims that later requests reuse; 0 keeps none (default: {DEFAULT_CACHE_MIB})",
    )
    parser.add_argument(
        "--state",
        action="append",
        default=[],
        metavar="FILE",
        help="a document from `ask --save-state`. Requests name manual.safetensors as the model `manual`. Repeatable",
    )
    parser.add_argument("--chat-template", metavar="NAME", help="with-tools, plain or a Jinja file, as in `sft`")
    add_selection_arguments(parser)


def run(args: argparse.Namespace) -> None:
    require(0 < args.port < 2**16, f"--port must be from 1 to 65535, not {args.port}.")
    require_integer("--cache-mib", args.cache_mib, minimum=0)
    for module in ("fastapi", "uvicorn", "openai"):
        needs(module, "serve")
    documents = _by_name(args.state, args.model)
    if is_adapter(args.model):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the copy is removed
        with merged_copy(args.model) as merged, standing_in(args.model, merged):
            return _serve(args, _settings(args, Source(merged), documents))
    _serve(args, _settings(args, Source(args.model), documents))


def _by_name(files: Sequence[str], model: str) -> dict[str, str]:
    documents: dict[str, str] = {}
    for path in map(Path, files):
        require(path.is_file(), f"{path} is not a file. Write one with `read-twice ask --save-state`.")
        require(path.stem not in (model, *documents), f"Two models would be called {path.stem}. Rename {path}.")
        documents[path.stem] = str(path)
    return documents


def _settings(args: argparse.Namespace, source: Source, documents: dict[str, str]) -> ServerSettings:
    config = source.read_json("config.json")
    if config is None:
        raise FileNotFoundError(
            f"{args.model} has no config.json; give a checkpoint's or an adapter's folder or hub id."
        )
    require(
        config.get("architectures"), f"{args.model} is not in transformers' format. Run `read-twice convert` on it."
    )
    model_type, is_batched = config.get("model_type", ""), "--continuous-batching" in args.other_flags
    require(
        not (is_batched and model_type in MODELS),
        "--continuous-batching needs a key-value cache, which this model lacks. Drop the flag.",
    )
    require(
        not config.get("slots") or args.chat_template in (None, "with-tools"),
        "A converted model knows the marks of its own chat template only. Use --chat-template with-tools, or none.",
    )
    require(args.slots or config.get("slots") or not args.embedder, EMBEDDER_NEEDS_SLOTS)
    saved = source.read_json("generation_config.json") or {}
    return ServerSettings(
        model=args.model,
        model_type=model_type,
        own_slots=config.get("slots"),
        slots=args.slots,
        embedder=args.embedder,
        reading={name: saved.get(name) for name in OUR_OPTIONS if model_type in MODELS},
        max_tokens=max(saved.get("max_new_tokens") or 0, DEFAULT_MAX_TOKENS),
        cache_mib=args.cache_mib,
        documents=documents,
        chat_template=args.chat_template,
        is_batched=is_batched,
    )


def _serve(args: argparse.Namespace, settings: ServerSettings) -> None:
    dtype = "auto" if torch.accelerator.is_available() else "float32"
    own = ["--host", "127.0.0.1", "--port", str(args.port), "--dtype", dtype]
    sys.argv = ["", "serve", args.model, *own, *args.other_flags]
    try:
        with settings.in_force():
            runpy.run_module("read_twice.server.start", run_name="__main__", alter_sys=True)
    except RuntimeError as error:  # an error in the model's process arrives as text
        kind, _, message = str(error).partition(": ")
        if kind != StartError.__name__:
            raise
        raise StartError(message) from None
