"""Tells the backbone where the prompts end when TRL calls it.

TRL's trainers replace the model's `forward` with one that keeps the labels, calls the backbone, and applies the head
itself. PEFT calls `forward` without running hooks, so only a wrapper around that replacement sees the labels.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from read_twice.runtime.backbone import the_input
from read_twice.runtime.labels import checked_labels, prompt_lengths, require_real_tokens
from read_twice.runtime.layout import Layout
from read_twice.runtime.plan import plan_reading
from read_twice.runtime.quantization import QuantizedLinear
from read_twice.support.checks import require

SKIPS_THE_HEAD = "fused_lm_head"  # the argument by which TRL asks its replacement to do so
NO_PROMPT = (
    "TRL gave every token a label, so this JRT model cannot tell where a prompt ends, and its encoder would not train. "
    "For plain text, pass `data_collator=read_twice.DataCollatorForJRT(model.config, mlm_probability=0)`. For chats, "
    "use `dataset.map(lambda r: dict(prompt=r['messages'][:-1], completion=r['messages'][-1:]), remove_columns="
    "'messages')`. For prompts and completions, leave `completion_only_loss` on."
)


def is_trls_forward(value: Any) -> bool:
    is_method = isinstance(value, MethodType)
    return is_method and SKIPS_THE_HEAD in inspect.signature(value.__func__, follow_wrapped=False).parameters


def naming_prompts(replacement: MethodType) -> MethodType:
    function = replacement.__func__

    @functools.wraps(function)
    def forward(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get(SKIPS_THE_HEAD):
            return function(model, *args, **kwargs)
        given = dict(zip(("input_ids", "attention_mask", "position_ids"), args, strict=False))
        with _head_of_floats(model):
            return function(model, *args, **kwargs | _prompt_arguments(model, given | kwargs))

    return MethodType(forward, replacement.__self__)


@contextmanager
def _head_of_floats(model: PreTrainedModel) -> Iterator[None]:
    """TRL multiplies by the head's weight itself."""
    head = model.lm_head
    if isinstance(head, QuantizedLinear):
        model.lm_head = head.unpacked(model.dtype)
    try:
        yield
    finally:
        model.lm_head = head


def _prompt_arguments(model: PreTrainedModel, call: dict[str, Any]) -> dict[str, Any]:
    """What the backbone needs beside this call's arguments."""
    tokens = the_input(call.get("input_ids"), call.get("inputs_embeds"))
    layout = model.model.lay_out(tokens, call.get("attention_mask"), call.get("position_ids"), None, call)
    labels = checked_labels(layout, call.get("labels"), call.get("shift_labels"), call.get("position_ids"))
    require_real_tokens(labels, model.config.unpadded_vocab_size)
    return {"layout": layout} | _prefix_arguments(model, call, layout, labels)


def _prefix_arguments(model: PreTrainedModel, call: dict[str, Any], layout: Layout, labels: Tensor) -> dict[str, Any]:
    """The arguments with which the backbone reads each prompt as `generate` would."""
    named = {name: call.get(name) for name in ("prefix_lengths", "prefix_mask")}
    if any(value is not None for value in named.values()):  # by one of our collators
        if model.training and model._pads_prompts and call.get("official_mask") is None:
            model._train_without_padding(layout, **named)
        return model._prefix_for_loss(layout, None, call.get("input_ids"), labels, None, **named)
    lengths = prompt_lengths(layout, labels)
    unlabelled_start = 1 if layout.packed else 0  # packing hides each document's first token
    if int(lengths.max()) <= unlabelled_start:
        require(not model.config.has_encoder, NO_PROMPT)
        return {}

    plan = plan_reading(model)
    require(
        not plan.iterative,
        "Under `prefix_strategy='iterative'` every token has a prefix of its own, which one pass cannot score. Set "
        "`model.generation_config.prefix_strategy = 'none'`.",
    )
    if not (plan.left_pad or plan.repeats > 1):
        return {"prefix_mask": layout.leading_flags(lengths)}
    require(
        not layout.packed,
        "This model pads or repeats its prompts when it generates, which packed rows do not allow. Turn `packing` and "
        "`padding_free` off.",
    )
    return {"prefix_mask": layout.leading_flags(lengths.clamp(min=1)), "reading_plan": plan}
