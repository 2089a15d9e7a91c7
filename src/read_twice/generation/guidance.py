"""Reads the negative prompt of `guidance_scale` in the same way as the prompt itself."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from read_twice.generation.plan import ReadingPlan


class NegativePromptModel:
    """Stands in for the model in transformers' guidance processor, which sends the prompt and then each new token."""

    def __init__(self, model: PreTrainedModel, plan: ReadingPlan) -> None:
        self.model, self.cache = model, model.cache_class()
        self.plan = ReadingPlan(plan.repeats, plan.left_pad, plan.iterative, plan.chunk_size)
        self.ids: Tensor | None = None  # all that has been sent

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, **_: Any) -> Any:
        if self.ids is None:
            self.ids = input_ids
        elif self.plan.iterative:
            self.ids = torch.cat([self.ids, input_ids], dim=1)
            self.plan = replace(self.plan, generated=self.plan.generated + 1)
        else:
            return self.model(input_ids, cache=self.cache, return_dict=True)
        return self.model(self.ids, attention_mask, cache=self.cache, reading_plan=self.plan, return_dict=True)
