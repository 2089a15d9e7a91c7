"""How a prompt is to be read: the one object that `generate` and `prefill` hand to `forward`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from read_twice.configuration.base import RecurrentConfig
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.hooks import is_watched
from read_twice.support.checks import require, require_integer, require_repeats

STRATEGIES = ("none", "left_pad", "read_twice", "iterative")
# Tokens read at once beyond the prefix: few enough to stay in a CPU's cache, or enough to fill a GPU.
CPU_CHUNK = 256
ACCELERATOR_CHUNK = 8192
WHOLE_PROMPT = 2**31


@dataclass(frozen=True)
class ReadingPlan:
    """Given to `forward` with a whole prompt, it has that prompt repeated, padded and read in pieces.

    transformers' loop sees only the caller's prompt, so streamers, logits processors and lengths need no correction.
    The reading happens inside `forward`, behind PEFT's and accelerate's wrappers.

    Attributes:
        repeats: how many times a new prompt is read.
        left_pad: whether a new prompt is padded to `encoder_length`.
        iterative: whether everything is read again for each new token, until the encoder is full.
        chunk_size: tokens read at once beyond the prefix.
        prefix_lengths: [prompts] or [1], if the caller named a shorter prefix than the prompt.
        official_mask: [prompts, width], if the caller gave one.
        all_new: whether the caller said that no input token is in the cache.
        is_draft: whether the model is an assistant, whose text may have been tokenized anew.
        copies: rows for each prompt, as beams or samples.
        generated: how many of the input's last columns were generated. If any, the cache is read afresh.
        drafts: how many of its last columns are an assistant's guesses, which may be rolled back.
    """

    repeats: int = 1
    left_pad: bool = False
    iterative: bool = False
    chunk_size: int = CPU_CHUNK
    prefix_lengths: Tensor | None = None
    official_mask: Tensor | None = None
    all_new: bool = False
    is_draft: bool = False
    copies: int = 1
    generated: int = 0
    drafts: int = 0


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def repeats_and_strategy(given: Mapping[str, Any], saved: Mapping[str, Any]) -> tuple[int, str]:
    """From `generate`'s options, or else from the fields of a saved generation config."""
    count = first_given(given.get("prompt_repeats"), saved.get("prompt_repeats"), 1)
    strategy = first_given(given.get("prefix_strategy"), saved.get("prefix_strategy"), "none")
    require_repeats("prompt_repeats", count)
    require(strategy in STRATEGIES, f"`prefix_strategy` must be one of {', '.join(STRATEGIES)}, not {strategy!r}.")
    if strategy == "read_twice":  # and then pad, if that is what the model needs
        return max(count, 2), first_given(saved.get("prefix_strategy"), "none")
    return count, strategy


def plan_for_options(model: PreTrainedModel, options: Mapping[str, Any]) -> ReadingPlan:
    """`options` are `generate`'s, and may include a `generation_config`."""
    config = options.get("generation_config")
    names = "prompt_repeats", "prefix_strategy", "prefill_chunk_size"
    # An assistant is handed its main model's config, whose ways of reading need not suit it.
    is_draft = bool(getattr(config, "is_assistant", False))
    configured = {name: getattr(config, name, None) for name in (names[2:] if is_draft else names)}
    plan = plan_reading(model, *(first_given(options.get(name), configured.get(name)) for name in names))
    return replace(plan, is_draft=is_draft)


def copies_of_prompt(model: PreTrainedModel, options: Mapping[str, Any]) -> int:
    """How many times any model's `generate` reads a new prompt under these options."""
    return plan_for_options(model, options).repeats if isinstance(model.config, RecurrentConfig) else 1


def plan_reading(
    model: PreTrainedModel, repeats: int | None = None, strategy: str | None = None, chunk_size: int | None = None
) -> ReadingPlan:
    """Checks the options against the model. One that is None comes from the model's generation config."""
    saved = vars(model.generation_config)
    count, strategy = repeats_and_strategy({"prompt_repeats": repeats, "prefix_strategy": strategy}, saved)
    usual_size = CPU_CHUNK if model.device.type == "cpu" else ACCELERATOR_CHUNK
    if isinstance(model.config, RecurrentConfig) and is_watched(model.get_decoder().layers):
        usual_size = WHOLE_PROMPT  # as for a Llama, so that a hook's last column is the prompt's
    size = first_given(chunk_size, saved.get("prefill_chunk_size"), usual_size)
    require_integer("prefill_chunk_size", size)
    plan = ReadingPlan(count, left_pad=strategy == "left_pad", iterative=strategy == "iterative", chunk_size=size)
    if plan.left_pad or plan.iterative:
        require(
            model.config.has_encoder,
            f"`prefix_strategy={strategy!r}` needs a JRT model with an encoder; use `prompt_repeats` instead.",
        )
    if plan.left_pad:
        require(
            None not in (model.config.encoder_length, model.config.prefix_pad_token_id),
            "Left padding needs `encoder_length` and `prefix_pad_token_id` in the config; set them, or pass "
            "`prefix_strategy='none'`.",
        )
    return plan


def with_prompt_arguments(
    plan: ReadingPlan, cache: RecurrentCache, prompt: Tensor | None, arguments: dict[str, Any]
) -> tuple[ReadingPlan, dict[str, Any]]:
    """Moves to the plan those of `generate`'s arguments that describe the prompt alone, and returns the others."""
    rest = dict(arguments)
    rest.pop("logits_to_keep", None)
    lengths, flags, official = (rest.pop(name, None) for name in ("prefix_lengths", "prefix_mask", "official_mask"))
    require(flags is None, "`prefix_mask` is for packed rows, which `generate` does not take; use `prefix_lengths`.")
    if prompt is None:
        return replace(plan, official_mask=official), rest
    require(
        prompt.dim() >= 2 and prompt.shape[1] > 0,
        f"The prompt must be a batch of at least one token, not a tensor of shape {tuple(prompt.shape)}.",
    )
    batch, width = prompt.shape[:2]
    if lengths is not None:
        lengths = torch.as_tensor(lengths).reshape(-1)
        require(lengths.shape[0] in (1, batch), f"`prefix_lengths` needs an entry for each of {batch} rows.")
    require(official is None or official.shape == (batch, width), f"`official_mask` must have shape {(batch, width)}.")

    mask = rest.get("attention_mask")
    covers_the_cache = mask is not None and mask.shape[-1] != width
    if mask is not None and covers_the_cache:
        require(
            mask.shape[-1] == cache.get_seq_length() + width,
            f"`attention_mask` has {mask.shape[-1]} columns; it must cover the {width} input tokens, or those and the "
            f"{cache.get_seq_length()} in the cache.",
        )
        rest["attention_mask"] = mask[:, -width:]
    return replace(plan, prefix_lengths=lengths, official_mask=official, all_new=plan.all_new or covers_the_cache), rest
