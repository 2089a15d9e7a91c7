"""Serve a model to OpenAI's clients, and reuse what it has read."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import BitsAndBytesConfig

from read_twice.cli.options import add_selection_arguments, fastest_device, json_object, pass_on_flags, positive
from read_twice.conversion.adapters import is_adapter, lineage
from read_twice.conversion.foreign import MODELS
from read_twice.reader.index import EMBEDDER_NEEDS_SLOTS
from read_twice.server.settings import DEFAULT_CACHE_MIB, ServerSettings, say
from read_twice.support.checks import require, require_integer
from read_twice.support.optional import needs

QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "bnb-8bit": {"load_in_8bit": True},
    "bnb-4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
}
LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
# Flags of `transformers serve`, as `args` names them.
VALUES = (
    "host", "port", "device", "dtype", "attn_implementation", "quantization", "reasoning", "log_level", "default_seed",
    "max_model_len", "decision_config", "model_timeout", "api_server_count",
)  # fmt: skip
SWITCHES = ("trust_remote_code", "enable_cors", "enable_log_requests", "compile", "continuous_batching")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass_on_flags(parser, "The --cb-* flags of `transformers serve` work with --continuous-batching.")
    parser.add_argument("model", help="a model or an adapter, as a folder or hub id")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")
    parser.add_argument("--api-key", metavar="KEY", help="that every request must bear")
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
    _add_transformers_arguments(parser.add_argument_group("as in `transformers serve`"))


def _add_transformers_arguments(group: Any) -> None:
    group.add_argument("--device", help="default: the fastest for the model")
    group.add_argument("--dtype", help="default: float32 on a CPU, otherwise as stored")
    group.add_argument("--attn-implementation", metavar="NAME", help="such as flash_attention_2")
    group.add_argument("--quantization", choices=QUANTIZATIONS, help="by bitsandbytes")
    group.add_argument("--reasoning", choices=("on", "off", "auto"), help="default: as the chat template has it")
    group.add_argument("--chat-template-kwargs", type=json_object, metavar="JSON", help="the template's variables")
    group.add_argument("--log-level", type=str.lower, choices=LOG_LEVELS, default="info", help="default: info")
    group.add_argument("--default-seed", type=int, metavar="N", help="from which requests without a seed get theirs")
    group.add_argument("--max-model-len", type=positive, metavar="N", help="tokens of a prompt with its answer")
    group.add_argument("--decision-config", metavar="FILE", help="for /v1/systemone")
    for flag in ("--model-timeout", "--api-server-count"):
        group.add_argument(flag, type=int, metavar="N", help="only for --continuous-batching")
    for name in SWITCHES:
        group.add_argument(_flag(name), action=argparse.BooleanOptionalAction, help="off by default")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def run(args: argparse.Namespace) -> None:
    require(0 < args.port < 2**16, f"--port must be from 1 to 65535, not {args.port}.")
    require_integer("--cache-mib", args.cache_mib, minimum=0)
    require(args.api_key != "", "--api-key is empty. Give a key, or leave the flag out.")
    unknown = [flag for flag in args.other_flags if flag.startswith("--") and "-cb-" not in flag]
    require(not unknown, f"There is no flag {' '.join(unknown)}. --help lists them.")
    for module in ("fastapi", "uvicorn"):
        needs(module, "serve")
    documents, source = _by_name(args.state, args.model), lineage(args.model)[-1]
    config = source.read_json("config.json")
    if config is None:
        raise FileNotFoundError(
            f"{args.model} has no config.json; give a checkpoint's or an adapter's folder or hub id."
        )
    args.device = args.device or ("cpu" if fastest_device(args.model).type == "cpu" else "auto")
    args.dtype = args.dtype or ("float32" if args.device == "cpu" else "auto")
    require(
        not (args.continuous_batching and config.get("model_type") in MODELS),
        "--continuous-batching needs a key-value cache, which this model lacks. Drop the flag.",
    )
    reads_more = any(source.read_json(f"{kind}_config.json") for kind in ("processor", "preprocessor"))
    if (args.continuous_batching or reads_more) and not is_adapter(args.model):
        return _hand_over(
            args, "--continuous-batching" if args.continuous_batching else "a model that reads more than text"
        )
    if args.continuous_batching:
        say("An adapter is served without --continuous-batching. For that, merge it with `read-twice convert`.")
    require(
        not config.get("slots") or args.chat_template in (None, "with-tools"),
        "A converted model knows the marks of its own chat template only. Use --chat-template with-tools, or none.",
    )
    require(args.slots or config.get("slots") or not args.embedder, EMBEDDER_NEEDS_SLOTS)
    from read_twice.server.listening import serve

    serve(_settings(args, documents), args.host, args.port, args.log_level)


def _by_name(files: Sequence[str], model: str) -> dict[str, str]:
    documents: dict[str, str] = {}
    for path in map(Path, files):
        require(path.is_file(), f"{path} is not a file. Write one with `read-twice ask --save-state`.")
        require(path.stem not in (model, *documents), f"Two models would be called {path.stem}. Rename {path}.")
        documents[path.stem] = str(path)
    return documents


def _settings(args: argparse.Namespace, documents: dict[str, str]) -> ServerSettings:
    loading = {
        "dtype": args.dtype,
        "device_map": None if args.device == "cpu" else args.device,
        "trust_remote_code": args.trust_remote_code,
        "attn_implementation": args.attn_implementation,
        "quantization_config": args.quantization and BitsAndBytesConfig(**QUANTIZATIONS[args.quantization]),
    }
    thinking = {"enable_thinking": args.reasoning == "on"} if args.reasoning in ("on", "off") else {}
    return ServerSettings(
        model=args.model,
        loading={name: value for name, value in loading.items() if value},
        slots=args.slots,
        embedder=args.embedder,
        documents=documents,
        cache_mib=args.cache_mib,
        chat_template=args.chat_template,
        variables=(args.chat_template_kwargs or {}) | thinking,
        max_length=args.max_model_len,
        seed=args.default_seed,
        compiles=bool(args.compile),
        decision_config=args.decision_config,
        api_key=args.api_key,
        allows_any_origin=bool(args.enable_cors),
        logs_requests=bool(args.enable_log_requests),
    )


def _hand_over(args: argparse.Namespace, reason: str) -> None:
    """This process becomes transformers' own server."""
    require(
        not (args.state or args.chat_template or args.slots or args.embedder or args.api_key),
        f"Drop --state, --chat-template, --slots, --embedder and --api-key for {reason}.",
    )
    flags = [f"{_flag(name)}={value}" for name in VALUES if (value := getattr(args, name)) is not None]
    flags += [_flag(name) for name in SWITCHES if getattr(args, name)]
    flags += [f"--chat-template-kwargs={json.dumps(args.chat_template_kwargs)}"] if args.chat_template_kwargs else []
    say(f"With {reason}, this is transformers' server as it is: it ignores some fields, and counts no reuse.")
    command = ["-m", "transformers.cli.transformers", "serve", args.model, *flags, *args.other_flags]
    os.execv(sys.executable, [sys.executable, *command])
