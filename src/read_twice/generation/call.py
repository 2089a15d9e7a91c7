"""One call of `generate`: its plan, what each step of the loop sends to `forward`, and its negative prompt."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, StoppingCriteriaList

from read_twice.generation.plan import ReadingPlan
from read_twice.state.cache import RecurrentCache

# transformers hands its hooks nothing of ours. A model argument would do, but it copies those to an assistant model.
_running: "ContextVar[GenerateCall | None]" = ContextVar("generate_call", default=None)


@dataclass
class GenerateCall:
    """It belongs to one thread, and an assistant's `generate` inside it has its own.

    Attributes:
        plan: how the prompt is read.
        cache: the state that the call advances.
        is_callers: whether the caller passed that cache in.
        encoder_length: the model's cap on a prefix.
        is_kept: whether the caller will see it afterwards.
        watches_stops: whether the padding that stopped rows are fed must be kept out of the cache.
        prompt_width: the caller's columns, once the first step has been prepared.
        stopped: [rows], those that have stopped.
        padded: [rows], those that had stopped one step earlier, so that their newest token is padding.
        live_mask: [rows, columns], for iterative encoding: the mask so far, without that padding.
    """

    plan: ReadingPlan
    cache: RecurrentCache
    is_callers: bool
    encoder_length: int | None
    is_kept: bool = False
    watches_stops: bool = False
    prompt_width: int | None = None
    stopped: Tensor | None = None
    padded: Tensor | None = None
    live_mask: Tensor | None = None

    @staticmethod
    def current() -> "GenerateCall | None":
        return _running.get()

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)

    def note_stops(self, done: Tensor) -> None:
        self.padded = self.stopped
        self.stopped = done if self.stopped is None else done | self.stopped

    def step_arguments(self, input_ids: Tensor, mask: Tensor | None) -> dict[str, Any]:
        """What replaces the loop's own arguments for its next forward call. `input_ids` is the whole sequence."""
        whole_sequence = {"next_sequence_length": None, "is_first_iteration": True}
        if self.prompt_width is None:
            self.prompt_width = input_ids.shape[1]
            return whole_sequence | {"reading_plan": self.plan}
        if self._reads_again:
            plan = replace(self.plan, generated=input_ids.shape[1] - self.prompt_width)
            return whole_sequence | {"reading_plan": plan, "attention_mask": self._without_padding(input_ids, mask)}
        if self.padded is not None and input_ids.shape[0] > 1:
            return {"attention_mask": ~self.padded[:, None]}
        return {"attention_mask": None}

    @property
    def _reads_again(self) -> bool:
        """Once every row's encoder is full, stepping gives what reading again would."""
        if not self.plan.iterative or self.cache.snapshot is None:
            return False
        return self.encoder_length is None or int(self.cache.snapshot.prefix.min()) < self.encoder_length

    def _without_padding(self, input_ids: Tensor, mask: Tensor | None) -> Tensor | None:
        """The mask under which stopped rows end where they stopped."""
        if self.padded is None:
            return mask
        if self.live_mask is None:
            whole = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask != 0
            self.live_mask = whole[:, :-1]
        self.live_mask = torch.cat([self.live_mask, ~self.padded[:, None]], dim=1)
        return self.live_mask


class WatchedCriteria(StoppingCriteriaList):
    """Stopping criteria that tell a call which rows have stopped."""

    def __init__(self, criteria: StoppingCriteriaList, call: GenerateCall) -> None:
        super().__init__(criteria)
        self.call = call

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        done = super().__call__(input_ids, scores, **kwargs)
        self.call.note_stops(done)
        return done


class NegativePromptModel:
    """Reads the negative prompt of `guidance_scale` in the same way as the prompt itself.

    transformers' guidance processor calls it in place of the model, with that prompt and then each new token.
    """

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
