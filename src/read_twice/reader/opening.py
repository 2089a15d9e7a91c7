"""Keeps the state after the tokens that many prompts begin with, such as a system message and the tools' example."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from read_twice.chat.encoding import shared_start
from read_twice.configuration.base import RecurrentConfig
from read_twice.generation.plan import copies_of_prompt
from read_twice.generation.prefill import prefill
from read_twice.state.cache import RecurrentCache
from read_twice.state.fingerprint import fingerprint

SHORTEST_OPENING = 16  # tokens


class OpeningState:
    """It holds the latest opening alone. One that it lacks is read by the same calls, so reuse changes no answer."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self._kept: tuple[tuple[str, list[int]], RecurrentCache] | None = None

    def split(
        self, opening: Sequence[int], rows: Sequence[Sequence[int]], options: Mapping[str, Any]
    ) -> tuple[list[RecurrentCache], Sequence[Sequence[int]]]:
        """The state after as much of `opening` as every row begins with, and their rests. Or none, and the rows.

        `generate`'s `options`, and a penalty on repeats among them, may need to see whole prompts.
        """
        config, shared = self.model.config, min(shared_start(opening, row[:-1]) for row in rows)
        is_causal = isinstance(config, RecurrentConfig) and not config.has_encoder
        has_a_learned_prompt = getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)
        is_plain = is_causal and not has_a_learned_prompt and not options
        if shared < SHORTEST_OPENING or not is_plain or copies_of_prompt(self.model, {}) > 1:
            return [], rows
        key, kept = (fingerprint(self.model.get_decoder()), list(opening[:shared])), self._kept
        if kept is None or kept[0] != key:
            self._kept = kept = key, prefill(self.model, torch.tensor([key[1]]))[0]
        return [kept[1]], [row[shared:] for row in rows]
