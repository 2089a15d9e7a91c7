"""Writes a checkpoint in our format or in transformers' Mamba-2 format."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from transformers import Mamba2Config, Mamba2ForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.base import MIN_SLOTS
from read_twice.conversion import mamba2
from read_twice.conversion.branch_file import (
    load_joined,
    ready_branches,
)
from read_twice.conversion.foreign import model_type_of
from read_twice.conversion.loading import lineage, load_model, load_recurrent_model, load_tokenizer
from read_twice.conversion.quantize import BITS, samples_from, written_samples
from read_twice.conversion.quantize import quantize as quantized
from read_twice.conversion.teacher import ARCHITECTURES, converted_model, load_teacher
from read_twice.modeling_gated_ssm.model import GatedSSMForCausalLM
from read_twice.modeling_gated_ssm.scaling import scale_decay
from read_twice.modeling_jrt.model import JRTForCausalLM
from read_twice.support.checks import require, require_integer
from read_twice.support.files import require_free, require_output_folder, require_writable, scratch_folder, staged
from read_twice.text.files import gather

TARGETS = ("read-twice", "mamba2")
UNCALIBRATED = "none"


def to_mamba2(model: GatedSSMForCausalLM) -> Mamba2ForCausalLM:
    """A `GatedSSMForCausalLM` as transformers' `Mamba2ForCausalLM`, with any decay scale folded into its gates.

    Args:
        model: the model to export. It is not changed. Merge any adapter first, with `merge_and_unload()`.

    Returns:
        A model with copies of the weights, which runs without this package. A convolution that has no bias gets one of
        zeros, which llama.cpp needs.
    """
    require(model.config.model_type == "gated_ssm", "Only a GatedSSM model can be exported as Mamba-2.")
    require(
        getattr(model.config, "quantization_config", None) is None,
        "A quantised model cannot be exported; export its original, or call `model.dequantize()` first.",
    )
    fields = {name: getattr(model.config, name) for name in (*mamba2.SHARED_FIELDS, *mamba2.CARRIED_FIELDS)}
    fields["time_step_limit"] = fields["time_step_limit"] or [0.0, float("inf")]
    for name in ("layer_norm_epsilon", "initializer_range", "time_step_min", "time_step_max", "time_step_floor"):
        fields[name] = float(fields[name])
    weights = model.state_dict()
    names = mamba2.names(model.config, "embeddings")
    require(
        weights.keys() == {ours for (ours,) in names.values()},
        "The model has adapters; call `merge_and_unload()` before exporting it.",
    )
    tensors = {name: weights[ours].clone() for name, (ours,) in names.items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    mamba2.suit_other_engines(fields, tensors)
    generation = type(model.generation_config).from_dict(model.generation_config.to_dict())
    if (first_unused := model.config.unpadded_vocab_size) is not None:
        unused = range(first_unused, model.config.vocab_size)
        generation.suppress_tokens = sorted({*(generation.suppress_tokens or ()), *unused})
    return Mamba2ForCausalLM.from_pretrained(
        None, config=Mamba2Config(**fields), state_dict=tensors, dtype=model.dtype, generation_config=generation
    )


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    to: str = "read-twice",
    tokenizer: str | None = None,
    dtype: str = "auto",
    preset: str | None = None,
    slots: int | None = None,
    quantize: str | None = None,
    decay_scale: float | None = None,
    calibration: str | Sequence[str | os.PathLike[str]] | None = None,
    window_dtype: str | None = None,
) -> None:
    """Writes a model to a new safetensors folder with its tokenizer, as `read-twice convert` does.

    An adapter is merged. Its base keeps its architecture unless `to`, `preset` or `slots` asks for another.

    Args:
        source: a folder or hub id: a Llama, Mistral or Qwen, one of our models, an official one, or an adapter.
        destination: a folder that is new or empty. It appears whole or not at all.
        to: "read-twice", or "mamba2" for transformers' own format.
        tokenizer: a folder or hub id. By default the source's, or the one that its format uses.
        dtype: "float32", "bfloat16" or "float16". By default as stored, or float32 for an adapter or `quantize`.
        preset: "faithful" or "compact", the ready distilled models of SmolLM2-135M-Instruct.
        slots: for a Transformer, the default `slots` of `Reader` and `Toolbox`; 1,024 by default.
        quantize: "int8" or "int4".
        decay_scale: multiplies the decay of a model with gates, as `scale_decay` does.
        calibration: files or folders of text on which int4 is rounded, or "none". By default the model writes its own.
        window_dtype: "bfloat16" halves a converted model's keys and values.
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
    require(
        to != "mamba2" or quantization is None, "transformers' Mamba-2 cannot read quantised weights; drop one flag."
    )
    if (adapters or quantization) and dtype == "auto":
        dtype = "float32"  # half precision would round a small update away, and saves nothing beside integers
    is_teacher = (whole.read_json("config.json") or {}).get("model_type") in ARCHITECTURES
    require(to != "mamba2" or not is_teacher, "Only a GatedSSM model can be exported as Mamba-2.")
    is_scaled_hybrid = (
        decay_scale is not None and not is_teacher and model_type_of(whole.read_json("config.json") or {}) is None
    )
    if preset is not None:
        model = load_joined(source, ready_branches(preset), dtype)
    elif (adapters or is_scaled_hybrid) and slots is None:
        model = load_model(source, dtype=dtype)
    elif is_teacher or slots is not None:
        model = converted_model(load_teacher(source, dtype, needs_full_attention=False), slots)
    else:
        model = load_recurrent_model(source, dtype=dtype)
    try:
        found = load_tokenizer(source, model.config, tokenizer)
    except OSError as error:
        if tokenizer is not None:
            raise
        warnings.warn(f"Converting without a tokenizer: {error}", stacklevel=2)
        found = None
    is_plain_merge = (bool(adapters) or is_scaled_hybrid) and slots is None and preset is None
    has_spare_rows = found is not None and len(found) < model.config.vocab_size
    if has_spare_rows and not is_plain_merge and model.config.unpadded_vocab_size is None:
        model.config.unpadded_vocab_size = len(found)
    if decay_scale is not None:
        scale_decay(model, decay_scale)
    if window_dtype is not None:
        require(isinstance(model, JRTForCausalLM), "--window-dtype is for a converted model. Drop it.")
        model.config.window_dtype = window_dtype
        model.config.check()
    if texts:
        require(found is not None, "--calibration needs the model's tokenizer. Name it with --tokenizer.")
        ids = [found.encode(each.text, add_special_tokens=False, verbose=False) for each in texts]
        model = quantized(model, "int4", samples_from(ids))
    elif quantization == "int4" and not named:
        model = quantized(model, "int4", written_samples(quantized(model, "int8")))
    elif quantization is not None:
        model = quantized(model, quantization)
    with staged(destination) as draft:
        (to_mamba2(model) if to == "mamba2" else model).save_pretrained(draft)
        if found is not None:
            found.save_pretrained(draft)
    if to == "mamba2":
        mamba2.warn_of_other_engines(model.config)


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
