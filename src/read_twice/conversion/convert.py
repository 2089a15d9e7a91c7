"""Writes a checkpoint in our format, or in its family's own."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.base import MIN_SLOTS, RecurrentConfig
from read_twice.conversion.branch_file import load_joined, ready_branches
from read_twice.conversion.export import FORMATS, export, ignored_elsewhere, require_exportable
from read_twice.conversion.foreign import model_type_of
from read_twice.conversion.loading import lineage, load_model, load_recurrent_model, load_tokenizer
from read_twice.conversion.quantize import BITS, samples_from, written_samples
from read_twice.conversion.quantize import quantize as quantized
from read_twice.conversion.teacher import ARCHITECTURES, converted_model, load_teacher
from read_twice.modeling_gated_ssm.scaling import scale_decay
from read_twice.support.checks import require, require_integer
from read_twice.support.files import require_free, require_output_folder, require_writable, scratch_folder, staged
from read_twice.text.files import Document, gather

OURS = "read-twice"
TARGETS = (OURS, *FORMATS)
UNCALIBRATED = "none"


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    to: str = OURS,
    tokenizer: str | None = None,
    dtype: str = "auto",
    preset: str | None = None,
    slots: int | None = None,
    quantize: str | None = None,
    decay_scale: float | None = None,
    calibration: str | Sequence[str | os.PathLike[str]] | None = None,
    window_dtype: str | None = None,
    transformers_only: bool = False,
    trust_remote_code: bool = False,
) -> None:
    """Writes a model to a new safetensors folder with its tokenizer, as `read-twice convert` does.

    An adapter is merged. Its base keeps its architecture unless `to`, `preset` or `slots` asks for another.

    Args:
        source: a folder or hub id: a Llama, Mistral or Qwen, a published hybrid, one of our models, an official one,
            or an adapter.
        destination: a folder that is new or empty. It appears whole or not at all.
        to: "read-twice", or for a GatedSSM its family's `model_type`, such as "mamba2" or "qwen3_5".
        tokenizer: a folder or hub id. By default the source's, or the one that its format uses.
        dtype: "float32", "bfloat16" or "float16". By default as stored, or float32 for an adapter or `quantize`.
        preset: "faithful" or "compact", the ready distilled models of SmolLM2-135M-Instruct.
        slots: the default `slots` of `Reader` and `Toolbox`. By default 1,024 for a Transformer, and otherwise none.
        quantize: "int8" or "int4". It reads one tensor at a time, unless it must merge an adapter.
        decay_scale: multiplies the decay of a model with gates, as `scale_decay` does.
        calibration: files or folders of text on which int4 is rounded, or "none". By default the model writes its own.
        window_dtype: "bfloat16" halves attention's keys and values.
        transformers_only: with `to`, whether to write a model that llama.cpp or vLLM would compute otherwise.
        trust_remote_code: whether to run the code of a source that has a subclass or parts of its own.
    """
    source = os.fspath(source)
    quantization = quantize
    require(quantization in (None, *BITS), f"--quantize must be one of {', '.join(BITS)}, not {quantization!r}.")
    require(to in TARGETS, f"`to` must be one of {', '.join(TARGETS)}, not {to!r}.")
    require_output_folder(destination)
    require_free(destination, "remove it first")
    require_writable(destination)
    require(preset is None or slots is None, "A --preset has windows of its own; drop it, or drop --slots.")
    if slots is not None:
        require_integer("--slots", slots, MIN_SLOTS)
    require(calibration is None or quantization == "int4", "--calibration is for --quantize int4. Drop it.")
    named = [calibration] if isinstance(calibration, str | os.PathLike) else list(calibration or ())
    texts = [] if named in ([], [UNCALIBRATED]) else gather(map(Path, named), "utf-8-sig")
    *adapters, whole = lineage(source)
    require(
        not whole.find("adapter_config.json"),
        f"{whole.name} holds both a model and an adapter. Move the adapter_* files to a folder of their own.",
    )
    is_export = to != OURS
    require(
        not is_export or (quantization, slots, window_dtype) == (None, None, None),
        f"A {to} has no place for --quantize, --slots or --window-dtype. Drop them, or drop --to.",
    )
    require(is_export or not transformers_only, "--transformers-only is for --to. Drop it.")
    fields = whole.read_json("config.json") or {}
    is_teacher = fields.get("model_type") in ARCHITECTURES
    is_ours = model_type_of(fields) is not None
    require(not (is_export and is_teacher), "Only a Mamba-2 or a published hybrid can be exported. Drop --to.")
    if (adapters or quantization) and dtype == "auto":
        dtype = "float32"  # half precision would round a small update away, and saves nothing beside integers
    # As stored, the weights stay in their mapped files until each is quantised.
    loaded_as = "auto" if quantization and not adapters and preset is None else dtype
    keeps_architecture = bool(adapters) or (decay_scale is not None and not is_teacher)
    if preset is not None:
        model = load_joined(source, ready_branches(preset), loaded_as)
    elif keeps_architecture and (is_ours or slots is None):
        model = load_model(source, dtype=loaded_as, trust_remote_code=trust_remote_code)
    elif is_teacher or (slots is not None and model_type_of(fields) != "gated_ssm"):
        model = converted_model(load_teacher(source, loaded_as, needs_full_attention=False), slots)
    else:
        model = load_recurrent_model(source, dtype=loaded_as, trust_remote_code=trust_remote_code)
    try:
        found = load_tokenizer(source, model.config, tokenizer)
    except OSError as error:
        if tokenizer is not None:
            raise
        warnings.warn(f"Converting without a tokenizer: {error}", stacklevel=2)
        found = None

    config = model.config
    is_plain_merge = bool(adapters) and slots is None and preset is None
    keeps_all_rows = is_plain_merge or not isinstance(config, RecurrentConfig) or getattr(config, "family", None)
    if (
        found is not None
        and not keeps_all_rows
        and config.unpadded_vocab_size is None
        and len(found) < config.vocab_size
    ):
        config.unpadded_vocab_size = len(found)
    if decay_scale is not None:
        scale_decay(model, decay_scale)
    for name, value in (("slots", slots), ("window_dtype", window_dtype)):
        if value is not None:
            require(
                isinstance(config, RecurrentConfig), "--window-dtype is for a model that our classes load. Drop it."
            )
            setattr(config, name, value)
            config.check()
    if quantization is not None:
        is_calibrated = quantization == "int4" and named != [UNCALIBRATED]
        samples = _calibration_samples(model, found, texts) if is_calibrated else []
        model = quantized(model, quantization, samples, getattr(torch, dtype), consumes=True)
    if is_export:
        _require_faithful_export(model, to, transformers_only)
    with staged(destination) as draft:
        if is_export:
            export(model, to, Path(draft))
        else:
            model.save_pretrained(draft)
        if found is not None:
            found.save_pretrained(draft)


def _calibration_samples(model: PreTrainedModel, tokenizer: Any, texts: Sequence[Document]) -> list[torch.Tensor]:
    if not texts:
        return written_samples(quantized(model, "int8", dtype=torch.float32))
    require(tokenizer is not None, "--calibration needs the model's tokenizer. Name it with --tokenizer.")
    return samples_from([tokenizer.encode(each.text, add_special_tokens=False, verbose=False) for each in texts])


def _require_faithful_export(model: PreTrainedModel, to: str, transformers_only: bool) -> None:
    require_exportable(model, to)
    ignored = ignored_elsewhere(model)
    require(
        transformers_only or not ignored,
        f"llama.cpp, Ollama or vLLM would ignore this model's {' and '.join(ignored)}, and give other logits without "
        "saying so. To run it in transformers alone, pass --transformers-only.",
    )
    if model.config.use_bias:
        warnings.warn(
            "llama.cpp and Ollama cannot load a model with `use_bias`. Run the export in transformers or vLLM.",
            stacklevel=3,
        )


@contextmanager
def merged_copy(adapter: str) -> Iterator[str]:
    """A temporary checkpoint of a merged adapter, for programs that load their models themselves."""
    with scratch_folder(tempfile.gettempdir()) as folder:
        convert(adapter, merged := os.path.join(folder, "merged"))
        yield merged


def save_beside(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Adds a checkpoint to a folder that holds other work. config.json comes last, so it marks a whole checkpoint."""
    with scratch_folder(folder) as draft:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        for path in sorted(Path(draft).iterdir(), key=lambda path: path.name == "config.json"):
            path.replace(folder / path.name)
