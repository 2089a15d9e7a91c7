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

from transformers import PreTrainedModel

from read_twice.core.backbone import the_input
from read_twice.core.labels import IGNORE, checked_labels
from read_twice.core.layout import Layout
from read_twice.core.quantized_layers import QuantizedLinear
from read_twice.generation.plan import ReadingPlan, plan_reading
from read_twice.selection.budget import Budget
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
    model._require_one_setting_for_the_batch()
    model._settle_settings()
    tokens = the_input(call.get("input_ids"), call.get("inputs_embeds"))
    layout = model.model.lay_out(tokens, call.get("attention_mask"), call.get("position_ids"), None, call)
    labels = checked_labels(layout, call.get("labels"), call.get("shift_labels"), call.get("position_ids"))
    return {"layout": layout} | _prefix_arguments(model, call, layout, labels)


def _prefix_arguments(model: PreTrainedModel, call: dict[str, Any], layout: Layout, labels: Any) -> dict[str, Any]:
    named = {name: call.get(name) for name in ("prefix_lengths", "prefix_mask")}
    if any(value is not None for value in named.values()):  # by one of our collators
        return model._prefix_for_loss(layout, None, call.get("input_ids"), labels, None, **named)

    lengths = layout.count_leading(layout.compact(labels == IGNORE))  # [documents]
    longest = int(lengths.max())
    if longest <= layout.packed:  # packing hides each document's first token
        require(not model.config.has_encoder, NO_PROMPT)
        return {}
    plan = plan_reading(model)
    if not _is_read_as_it_stands(model, plan, layout, longest):
        return {"prefix_mask": layout.leading_flags(lengths.clamp(min=1)), "reading_plan": plan}
    return {"prefix_mask": layout.leading_flags(lengths)}


def _is_read_as_it_stands(model: PreTrainedModel, plan: ReadingPlan, layout: Layout, longest_prompt: int) -> bool:
    require(
        not plan.iterative,
        "Under `prefix_strategy='iterative'` every token has a prefix of its own, which one pass cannot score. Set "
        "`model.generation_config.prefix_strategy = 'none'`.",
    )
    selects = model.config.slots is not None and not Budget(model.config.slots, plan.repeats).fits(longest_prompt)
    is_rearranged = plan.left_pad or plan.repeats > 1 or selects
    require(
        not (is_rearranged and layout.packed),
        "This model pads, repeats or shortens its prompts when it generates, which packed rows do not allow. Turn "
        "`packing` and `padding_free` off.",
    )
    return not is_rearranged
