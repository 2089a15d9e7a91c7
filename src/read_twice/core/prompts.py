"""Has a loss taken after prompts as `generate` would read them: selected, repeated or padded."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from read_twice.core.labels import IGNORE
from read_twice.core.layout import Layout
from read_twice.generation.plan import plan_reading
from read_twice.selection.budget import Budget
from read_twice.support.checks import require


def prompt_lengths(layout: Layout, labels: Tensor) -> Tensor:
    """[documents], the tokens before each one's first label."""
    return layout.count_leading(layout.compact(labels == IGNORE))


def rearranging_arguments(model: PreTrainedModel, layout: Layout, labels: Tensor) -> dict[str, Any]:
    """Those with which the backbone reads the prompts as `generate` does. None, if that is as they stand."""
    lengths, plan = prompt_lengths(layout, labels), plan_reading(model)
    longest = int(lengths.max())
    if longest <= layout.packed:  # plain text; packing hides each document's first token
        return {}
    require(
        not plan.iterative,
        "Under `prefix_strategy='iterative'` every token has a prefix of its own, which one pass cannot score. Set "
        "`model.generation_config.prefix_strategy = 'none'`.",
    )
    selects = model.config.slots is not None and not Budget(model.config.slots, plan.repeats).fits(longest)
    if not (plan.left_pad or plan.repeats > 1 or selects):
        return {}
    require(
        not layout.packed,
        "This model pads, repeats or shortens its prompts when it generates, which packed rows do not allow. Turn "
        "`packing` and `padding_free` off.",
    )
    return {"prefix_mask": layout.leading_flags(lengths.clamp(min=1)), "reading_plan": plan}
