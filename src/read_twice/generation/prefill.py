"""Reads prompts as `generate` would, without writing a token."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from read_twice.generation.plan import ReadingPlan, plan_reading
from read_twice.state.cache import RecurrentCache


@torch.no_grad()
def prefill(
    model: PreTrainedModel,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    cache: RecurrentCache | None = None,
    plan: ReadingPlan | None = None,
) -> tuple[RecurrentCache, Tensor]:
    """Reads prompts into a state.

    Args:
        model: one of our language models, or a PEFT model around one.
        input_ids: [batch, length].
        attention_mask: [batch, length], zero at padding.
        cache: a state to continue and advance, as in `generate`. By default a new one.
        plan: how to read. By default, as the model's generation config says.

    Returns:
        The state, and the float32 logits of the next token, [batch, vocabulary].
    """
    is_callers, plan = cache is not None, plan or plan_reading(model)
    state: RecurrentCache = model.cache_class() if cache is None else cache
    backbone, mask = model.get_decoder(), None if attention_mask is None else attention_mask.to(model.device)
    backbone.require_own_kind(state)
    with state.transaction(backbone, is_callers):
        ids = input_ids.to(model.device)
        output = model(input_ids=ids, attention_mask=mask, cache=state, reading_plan=plan, return_dict=True)
    return state, output.logits[:, -1].float()
