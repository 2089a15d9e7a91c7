"""Reads a long text into one of our states with flat memory, and refuses one that a model has no room for."""

from array import array
from collections.abc import Iterable
from dataclasses import replace

from transformers import PreTrainedModel

from read_twice.chat.encoding import TextGuard
from read_twice.generation.plan import plan_reading
from read_twice.generation.prefill import prefill
from read_twice.prompting.pieces import left_padded
from read_twice.state.cache import RecurrentCache
from read_twice.support.checks import require

INSTALMENT = 2**18  # tokens; while they are read, each takes about 100 bytes


def after_reading(
    model: PreTrainedModel, guard: TextGuard, cache: RecurrentCache, pieces: Iterable[list[int]]
) -> RecurrentCache:
    """The state after more ids. `cache` stays as it is."""
    plan, state, waiting = replace(plan_reading(model), all_new=True), cache.copy(), array("i")
    prefix = model.config.encoder_length if getattr(model.config, "has_encoder", False) else 0
    # A new state's first call is its whole prefix, and all that `prompt_repeats` repeats.
    is_indivisible = not state.is_initialized and (prefix is None or plan.repeats > 1)

    def read() -> None:
        prefill(model, **left_padded(guard.tokenizer, [waiting]), cache=state, plan=plan)
        del waiting[:]

    for piece in pieces:
        waiting.extend(piece)
        if not is_indivisible and len(waiting) > max(INSTALMENT, prefix or 0):
            read()
    if waiting:
        read()
    return state


def require_room_for(model: PreTrainedModel, guard: TextGuard, texts: Iterable[str], cure: str) -> None:
    """Stops tokenizing at the model's limit, so that a file far beyond it is refused at once."""
    limit, count = getattr(model.config, "max_position_embeddings", None), 0
    if limit is None:
        return
    for piece in (piece for text in texts for piece in guard.pieces(text)):
        count += len(piece)
        require(count <= limit, f"The text has more than the {limit:,} tokens that this model reads. {cure}")
