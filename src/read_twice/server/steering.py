"""The parts of a job that `generate` has no option for. Each looks at the answer alone, never at the prompt."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase, StoppingCriteria

from read_twice.server.job import Job, RequestStatus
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
            tokens, biases = zip(*self.job.biases, strict=True)
            require(max(tokens) < scores.shape[1], f"`logit_bias` names token {max(tokens)}, which the model lacks.")
            scores[:, list(tokens)] += scores.new_tensor(biases)
        return scores


class Openings(LogitsProcessor):
    """Makes the answer start with one of some lists of ids. The model chooses where they differ."""

    def __init__(self, openings: list[list[int]], prompt_width: int) -> None:
        self.openings, self.prompt_width = openings, prompt_width

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.clone()
        for row, answer in enumerate(input_ids[:, self.prompt_width :].tolist()):
            begun = [ids for ids in self.openings if len(ids) > len(answer) and ids[: len(answer)] == answer]
            if begun:
                is_banned = torch.ones_like(scores[row], dtype=torch.bool)
                is_banned[[ids[len(answer)] for ids in begun]] = False
                scores[row, is_banned] = -torch.inf
        return scores


class Stops(StoppingCriteria):
    """Ends an answer at any of the job's texts, and gives up on one that nobody waits for."""

    def __init__(self, job: Job, prompt_width: int, tokenizer: PreTrainedTokenizerBase) -> None:
        self.texts, self.status = job.stop, RequestStatus(job.status)
        self.prompt_width, self.tokenizer = prompt_width, tokenizer

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        self.status.require_waiting()
        answers = input_ids[:, self.prompt_width :].tolist()
        return torch.tensor([self._has_stop(answer) for answer in answers], device=input_ids.device)

    def _has_stop(self, answer: list[int]) -> bool:
        written = self.tokenizer.decode(answer) if self.texts else ""
        return any(text in written for text in self.texts)
