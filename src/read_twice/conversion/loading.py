"""Loads whatever a user names: a checkpoint of ours, a foreign one, any other causal model, or an adapter."""

import warnings
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from read_twice.conversion.adapters import lineage, with_adapters
from read_twice.conversion.foreign import MODELS, has_tokenizer, model_type_of, unsupported
from read_twice.hybrids.switch import KernelMismatchError, is_hybrid, use_fast_kernels


def load_model(name: str, *, keep_adapter: bool = False, **options: Any) -> Any:
    """An adapter is merged into its base, or with `keep_adapter` stays on it, ready to be trained further.

    A hybrid of transformers' runs on our kernels.
    """
    *adapters, whole = lineage(name, options)
    fields = whole.read_json("config.json") or {}
    model_class = MODELS.get(model_type_of(fields) or "", AutoModelForCausalLM)
    model = model_class.from_pretrained(whole.name, **options | whole.options)
    try:
        model = use_fast_kernels(model) if is_hybrid(model) else model
    except KernelMismatchError as error:  # a command can still run it as transformers does
        warnings.warn(str(error), stacklevel=2)
    return with_adapters(model, adapters, keep_adapter)


def load_recurrent_model(name: str, *, keep_adapter: bool = False, **options: Any) -> Any:
    """As `load_model`, for our own architectures only."""
    whole = lineage(name, options)[-1]
    fields = whole.read_json("config.json")
    if fields is None:
        raise FileNotFoundError(f"{name} has no config.json; give the folder or hub id of a checkpoint or an adapter.")
    if model_type_of(fields) is None:
        raise unsupported(whole, fields)
    return load_model(name, keep_adapter=keep_adapter, **options)


def tokenizer_source(name: str, config: PreTrainedConfig) -> str | None:
    """The checkpoint itself if it has a tokenizer, or an adapter's base, or the one that its format is known to use."""
    own = (source.name for source in lineage(name) if has_tokenizer(source))
    return next(own, getattr(config, "tokenizer_id", None))


def load_tokenizer(name: str, config: PreTrainedConfig, override: str | None = None) -> Any:
    source = override or tokenizer_source(name, config)
    if source is None:
        raise FileNotFoundError(
            f"{name} has no tokenizer, and none is known for it. Save one there, or use --tokenizer."
        )
    pinned = {} if override else {found.name: found.options for found in lineage(name)}.get(source, {})
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, **pinned)
    except OSError as error:
        raise OSError(f"The tokenizer {source} could not be loaded. Name a copy with --tokenizer.") from error
    if len(tokenizer) > config.vocab_size:
        raise ValueError(
            f"The tokenizer {source} has {len(tokenizer)} tokens, but the model has only {config.vocab_size}. Name "
            "the model's own with --tokenizer."
        )
    return tokenizer
