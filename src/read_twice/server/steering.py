"""The parts of a job that `generate` has no option for. Each looks at the answer alone, never at the prompt."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, StoppingCriteria

from read_twice.server.answer import PartialAnswer
from read_twice.server.job import Job
from read_twice.support.checks import require


class Penalties(LogitsProcessor):
    """`logit_bias` and the two penalties, as OpenAI defines them."""

    def __init__(self, job: Job, prompt_width: int) -> None:
        self.job, self.prompt_width = job, prompt_width

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        answer = input_ids[:, self.prompt_width :]
        counts = torch.zeros_like(scores).scatter_add_(1, answer, torch.ones_like(answer, dtype=scores.dtype))
        scores = scores - self.job.frequency_penalty * counts - self.job.presence_penalty * (counts > 0)
        if self.job.biases:
            tokens, biases = zip(*self.job.biases.items(), strict=True)
            require(max(tokens) < scores.shape[1], f"`logit_bias` names token {max(tokens)}, which the model lacks.")
            scores[:, list(tokens)] += scores.new_tensor(biases)
        return scores


class Streaming(StoppingCriteria):
    """Stops `generate` when an answer has ended, and is also its streamer. `pause` is called at each step."""

    def __init__(self, answer: PartialAnswer, prompt_width: int, pause: Callable[[], None]) -> None:
        self.answer, self.prompt_width, self.pause = answer, prompt_width, pause

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        self.pause()
        return torch.full((len(input_ids),), self.answer.has_ended, device=input_ids.device)

    def put(self, ids: Tensor) -> None:
        """As a streamer, which is first given the prompt."""
        tokens, self.prompt_width = ids.flatten().tolist()[self.prompt_width :], 0
        for token in tokens:
            self.answer.add(token)

    def end(self) -> None:
        pass
