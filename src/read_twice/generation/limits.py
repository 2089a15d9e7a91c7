"""Says so when a model is given more than it can recall."""

import warnings

from transformers import PreTrainedConfig

from read_twice.configuration.base import RecurrentConfig
from read_twice.state.snapshot import Snapshot

REST_IS_GONE = (
    "This cache holds only {slots:,} tokens of what was read, those chosen for an earlier question or else the latest, "
    "and the rest is gone. To select again for this question, pass the whole conversation, or use `read_twice.Reader`."
)
CANNOT_SELECT = (
    "This input is longer than the model's {slots:,} slots, so each token sees only that many before it. To select "
    "what a question needs, give the ids to `generate`, or use `read_twice.Reader`."
)
OUTRUNS_WINDOW = (
    "This text is longer than the {span:,} tokens that this model can be expected to recall, so an answer about its "
    "earlier part may be invented. With `Reader(..., slots=N)` or --slots N, the question picks what to read "
    "from any length."
)
TRAINED_LENGTH = 2048  # of the published Based and Mamba-2 models


def warn_if_outrun(config: PreTrainedConfig, tokens: int) -> None:
    """For a recurrent model without windows that set a limit. `generate` itself speaks for one with them."""
    is_ours = isinstance(config, RecurrentConfig)
    span = (config.encoder_length if is_ours and config.has_encoder else None) or TRAINED_LENGTH
    if tokens > span and not (is_ours and config.exact_span):
        warnings.warn(OUTRUNS_WINDOW.format(span=span), stacklevel=2)


def warn_if_forgotten(config: RecurrentConfig, before: Snapshot | None, after: Snapshot, new_tokens: int) -> None:
    """For a prompt that has been read. `before` is the state that it continued, with up to `new_tokens` a row."""
    slots, read = config.slots, int(after.positions.max())
    if slots is None:
        span = config.exact_span
        if span is not None and read > span:
            warnings.warn(OUTRUNS_WINDOW.format(span=span), stacklevel=2)
    elif before is not None and new_tokens > 1:  # one new token only goes on with an answer
        was_shortened = bool((before.positions < before.history.tokens).any())
        if was_shortened or read > slots:
            warnings.warn(REST_IS_GONE.format(slots=slots), stacklevel=2)
    elif before is None and read > slots:  # embeddings
        warnings.warn(CANNOT_SELECT.format(slots=slots), stacklevel=2)
