"""Arguments and inputs that several commands share."""

import argparse
import json
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.conversion.loading import lineage, load_model, load_tokenizer
from read_twice.documents.embedder import AUTO_EMBEDDER
from read_twice.kernels.extension import builds
from read_twice.runtime.quantization import QUANT_METHOD
from read_twice.studies.runner import processes
from read_twice.text.files import read_file, read_standard_input
from read_twice.tools.prompts import STYLES

DTYPES = ("auto", "float32", "bfloat16", "float16")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise argparse.ArgumentTypeError(f'must be a JSON object, such as {{"name": true}}, not {text!r}') from None


def setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} must be FIELD=VALUE in JSON, like feature_dim=8") from None


def _device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device of this machine; try cpu") from None


def _embedder(text: str) -> str | None:
    return None if text == "none" else text


def names_embedder(args: argparse.Namespace) -> bool:
    return args.embedder not in (None, AUTO_EMBEDDER)


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding; try utf-16 or cp1252") from None
    return text


class _Store(argparse.Action):
    """argparse's own lets a second flag replace the first in silence. Here lists add up, and others say so."""

    is_given = False

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        if self.is_given and self.nargs in ("+", "*"):
            values = [*(earlier or ()), *values]
        elif self.is_given and values != earlier:
            warnings.warn(f"{flag} takes one value, so {values} replaces {earlier}.", stacklevel=2)
        self.is_given = True
        setattr(namespace, self.dest, values)


def add_commands(parser: argparse.ArgumentParser, dest: str, modules: dict[str, ModuleType]) -> None:
    commands = parser.add_subparsers(dest=dest, required=True)
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.register("action", None, _Store)
        module.add_arguments(command)


def pass_on_flags(parser: argparse.ArgumentParser, epilog: str) -> None:
    """Flags that the command does not know become `args.other_flags`."""
    parser.epilog = epilog
    parser.allow_abbrev = False
    parser.set_defaults(other_flags=[])


def add_encoding_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", type=_encoding, default="utf-8-sig", help="of text files (default: UTF-8)")


def add_trust_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code in the model's folder")


def add_model_arguments(parser: argparse.ArgumentParser) -> argparse.Action:
    """Returns the argument that names the model."""
    model = parser.add_argument("model", help="a model or an adapter, as a folder or hub id")
    parser.add_argument("--tokenizer", help="a folder or hub id, if the model has no tokenizer of its own")
    parser.add_argument("--device", type=_device, help="default: the fastest for the model")
    parser.add_argument("--dtype", choices=DTYPES, help="default: float32 on a CPU, otherwise as stored")
    add_trust_argument(parser)
    return model


def add_selection_arguments(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    parser.add_argument(
        "--slots", type=positive, metavar="N",
        help="the model reads at most N tokens, which the question picks (default: a converted model's own, or all)",
    )  # fmt: skip
    parser.add_argument(
        "--embedder", type=_embedder, default=AUTO_EMBEDDER, metavar="MODEL",
        help="the sentence-transformers model that helps to pick, or none "
        "(default: all-MiniLM-L6-v2)",
    )  # fmt: skip


def add_bfcl_argument(parser: argparse.ArgumentParser, flag: str) -> None:
    parser.add_argument(flag, metavar="DIR", help="BFCL's v4 files (default: fetched from its publisher)")


def add_tool_prompt_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--style", choices=STYLES, help="how tools are shown (default: as tuned, else by the template, else ours)"
    )
    parser.add_argument(
        "--repeats", type=positive, help="times the tools and request are read (default: as tuned, or 1)"
    )


def fastest_device(name: str) -> torch.device:
    """The accelerator, unless it is Apple's and the weights are integers, which only the CPU's kernels read as such."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and accelerator.type == "mps" and builds():
        config = lineage(name)[0].read_json("config.json") or {}  # an adapter is merged into floats
        if (config.get("quantization_config") or {}).get("quant_method") == QUANT_METHOD:
            return torch.device("cpu")
    return accelerator or torch.device("cpu")


def open_model(args: argparse.Namespace) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    device = args.device or fastest_device(args.model)
    dtype = args.dtype or ("float32" if device.type == "cpu" else "auto")
    model = load_model(args.model, dtype=dtype, trust_remote_code=args.trust_remote_code)
    return model.to(device), load_tokenizer(args.model, model.config, args.tokenizer)


def open_study_model(args: argparse.Namespace) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """On this process's device, under `accelerate launch`."""
    state = processes(args.device)
    args.device = args.device or (state.device if state.num_processes > 1 else None)
    return open_model(args)


def read_text(name: str, encoding: str) -> str:
    """The text of a file, or of standard input for "-", with its line ends as newlines."""
    return (read_standard_input(encoding) if name == "-" else read_file(Path(name), encoding)).text
