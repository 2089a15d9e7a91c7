"""The model `read-twice` for lm-evaluation-harness. Importing this module registers it."""

import copy
import itertools
from typing import Any

import lm_eval.models  # noqa: F401  (the harness lists its own models only while its registry is empty)
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from read_twice.configuration.base import RecurrentConfig
from read_twice.conversion.convert import merged_copy
from read_twice.conversion.loading import is_adapter
from read_twice.runtime.generate import prefill
from read_twice.runtime.limits import Limits
from read_twice.support.checks import require, require_repeats
from read_twice.text.prompt import left_padded

# Its key in the harness's cache, a context and a continuation.
Request = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model("read-twice")
class ReadTwiceLM(HFLM):
    """The harness's `hf` model, but a JRT's encoder reads each context, and never what is scored.

    Args:
        pretrained: a loaded model, or the folder or hub id of a model or an adapter.
        repeats: how many times each prompt is shown, to any model.
        **options: those of the harness's `HFLM`, such as `tokenizer`, `batch_size` and `device`.
    """

    def __init__(self, pretrained: str | PreTrainedModel, repeats: int = 1, **options: Any) -> None:
        require_repeats("repeats", repeats)
        if isinstance(pretrained, str) and is_adapter(pretrained, options):
            require(
                options.get("revision") in (None, "main") and not options.get("subfolder"),
                "`revision` and `subfolder` do not apply to an adapter here. Download it, and name its folder.",
            )
            with merged_copy(pretrained) as merged:
                super().__init__(merged, **options)
            self.pretrained = pretrained
        else:
            super().__init__(pretrained, **options)
        self.repeats = repeats
        if options.get("max_length") is None and isinstance(self.config, RecurrentConfig):
            self._max_length = Limits(self.config).longest_prompt

    def _repeated(self, requests: list[Instance]) -> list[Instance]:
        copies = [copy.copy(request) for request in requests]
        for request in copies:
            context, *rest = request.args
            request.arguments = ("\n\n".join([context] * self.repeats) if context else context, *rest)
        return copies

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """Scores each continuation after its context, which is shown `repeats` times.

        Args:
            requests: the harness's requests, each with a context and a continuation.
            disable_tqdm: hides the progress bar.

        Returns:
            For each request, the continuation's log-probability, and whether greedy decoding would write it.
        """
        return super().loglikelihood(self._repeated(requests), disable_tqdm)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Continues each context, which is shown `repeats` times.

        Args:
            requests: the harness's requests, each with a context and its generation options.
            disable_tqdm: hides the progress bar.

        Returns:
            For each request, the text written before its first stop string.
        """
        return super().generate_until(self._repeated(requests), disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: list[Request], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        if not isinstance(self.config, RecurrentConfig):
            return super()._loglikelihood_tokens(requests, disable_tqdm, override_bs)
        size = override_bs or (self._detect_batch_size(requests) if self.batch_size == "auto" else self.batch_size)
        cut = [(context[-max(1, self.max_length + 1 - len(ending)) :], ending) for _, context, ending in requests]
        order = sorted(range(len(cut)), key=lambda index: (-len(cut[index][0]), cut[index][0]))
        results = {}
        for start in tqdm(range(0, len(order), size), "Scoring", disable=disable_tqdm or self.rank != 0):
            batch = order[start : start + size]
            for index, result in zip(batch, self._score([cut[index] for index in batch]), strict=True):
                results[index] = result
                if requests[index][0] is not None:
                    self.cache_hook.add_partial("loglikelihood", requests[index][0], result)
        return [results[index] for index in range(len(cut))]

    @torch.no_grad()
    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Each distinct context is read once, as `generate` reads a prompt, and its state is continued."""
        contexts = [context for context, _ in itertools.groupby(context for context, _ in pairs)]
        rows = [contexts.index(context) for context, _ in pairs]
        endings = [torch.tensor(end) for _, end in pairs]
        cache, first = prefill(self.model, **left_padded(self.tokenizer, contexts))
        logits: Tensor = first[rows, None]
        targets = pad_sequence(endings, batch_first=True).to(logits.device)
        if targets.shape[1] > 1:
            cache.batch_select_indices(rows)
            logits = torch.cat([logits, self.model(targets[:, :-1], cache=cache).logits.float()], dim=1)
        scores = logits.log_softmax(-1).gather(2, targets[..., None])
        is_best = logits.argmax(-1) == targets
        return [
            (float(scores[i, : len(end)].sum()), bool(is_best[i, : len(end)].all())) for i, end in enumerate(endings)
        ]
