"""Serve a model to OpenAI's clients, and reuse what it has read."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from read_twice.cli.options import add_selection_arguments, add_trust_argument, fastest_device, json_object, positive
from read_twice.conversion.loading import lineage
from read_twice.server.settings import DEFAULT_CACHE_MIB, ServerSettings
from read_twice.support.checks import require, require_integer
from read_twice.support.dependencies import needs
from read_twice.tools.prompts import STYLES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model or an adapter, as a folder or hub id")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument(
        "--api-key", action="append", default=[], metavar="KEY", help="every request must bear one. Repeatable"
    )
    keys.add_argument("--no-api-key", action="store_true", help="let anyone in, even beyond loopback")
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a further name for loopback, as behind a proxy",
    )
    parser.add_argument(
        "--cache-mib",
        type=int,
        default=DEFAULT_CACHE_MIB,
        metavar="N",
        help=f"memory for the states that later requests reuse; 0 keeps none (default: {DEFAULT_CACHE_MIB})",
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
    parser.add_argument(
        "--style", choices=STYLES, help="how tools are shown (default: as tuned, else by the template, else primed)"
    )
    parser.add_argument(
        "--no-confirm", action="store_true", help="send an untrained model's calls at once, though they may write"
    )
    parser.add_argument(
        "--read-only", action="append", default=[], metavar="TOOL", help="a tool that only reads. Repeatable"
    )
    parser.add_argument("--device", help="default: the fastest for the model")
    parser.add_argument("--dtype", help="default: float32 on a CPU, otherwise as stored")
    parser.add_argument("--reasoning", choices=("on", "off", "auto"), help="default: as the chat template has it")
    parser.add_argument("--chat-template-kwargs", type=json_object, metavar="JSON", help="the template's variables")
    parser.add_argument("--default-seed", type=int, metavar="N", help="from which requests without a seed get theirs")
    parser.add_argument("--max-model-len", type=positive, metavar="N", help="tokens of a prompt with its answer")
    parser.add_argument("--enable-cors", action="store_true", help="let web pages of any origin send requests")
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> None:
    require(0 < args.port < 2**16, f"--port must be from 1 to 65535, not {args.port}.")
    require_integer("--cache-mib", args.cache_mib, minimum=0)
    require(all(args.api_key), "--api-key is empty. Give a key, or leave the flag out.")
    for module in ("fastapi", "uvicorn"):
        needs(module, "serve")
    documents = _by_name(args.state, args.model)
    config = lineage(args.model)[-1].read_json("config.json")
    if config is None:
        raise FileNotFoundError(
            f"{args.model} has no config.json; give a checkpoint's or an adapter's folder or hub id."
        )
    args.device = args.device or ("cpu" if fastest_device(args.model).type == "cpu" else "auto")
    args.dtype = args.dtype or ("float32" if args.device == "cpu" else "auto")
    from read_twice.server.app import serve

    serve(_settings(args, documents), args.host, args.port)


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
        api_keys=tuple(args.api_key),
        is_open=args.no_api_key,
        hosts=tuple(name.lower() for name in args.allow_host),
        allows_any_origin=args.enable_cors,
        style=args.style,
        confirms=not args.no_confirm,
        read_only=tuple(args.read_only),
    )
