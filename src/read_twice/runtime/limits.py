"""How much a model can read. A longer prompt is refused, and a text that outruns what it recalls is warned of."""

import warnings

from transformers import PreTrainedConfig

from read_twice.configuration.base import RecurrentConfig

TRAINED_LENGTH = 2048  # of the published Based and Mamba-2 models
ASK_A_READER = "To ask about a longer text, use `read_twice.Reader` with `slots`, or `read-twice ask --slots N`."
OUTRUNS_RECALL = (
    "This text is longer than the {span:,} tokens that this model can be expected to recall, so an answer about its "
    "earlier part may be invented. " + ASK_A_READER
)


class Limits:
    """The limits of one of our models, in tokens. Each is None where there is none, as in a JRT or a Mamba-2.

    Attributes:
        longest_prompt: the most that it accepts at once: the context of a model with attention, or else its window.
        reach: the most that it recalls: that context, or a distilled model's longest window.
    """

    def __init__(self, config: RecurrentConfig) -> None:
        context = getattr(config, "max_position_embeddings", None)
        self.has_only_windows = bool(config.slots and config.exact_span)
        self.longest_prompt = config.exact_span if self.has_only_windows else context
        self.reach = config.exact_span or context

    def require_readable(self, tokens: int) -> None:
        if self.longest_prompt is None or tokens <= self.longest_prompt:
            return
        convert_again = " To read more, convert its teacher again." if self.has_only_windows else ""
        raise ValueError(
            f"This input has {tokens:,} tokens, and the model reads at most {self.longest_prompt:,}.{convert_again} "
            + ASK_A_READER
        )

    def warning_after(self, tokens: int) -> str | None:
        """What to tell the user once a row has read this many tokens, if anything."""
        return OUTRUNS_RECALL.format(span=self.reach) if self.reach is not None and tokens > self.reach else None

    def warn_beyond_reach(self, tokens: int) -> None:
        if warning := self.warning_after(tokens):
            warnings.warn(warning, stacklevel=2)


def warn_if_outrun(config: PreTrainedConfig, tokens: int) -> None:
    """Warns for a recurrent model that has read more than such models are trained on. One with a reach warns itself."""
    is_ours = isinstance(config, RecurrentConfig)
    span = (config.encoder_length if is_ours and config.has_encoder else None) or TRAINED_LENGTH
    if tokens > span and not (is_ours and Limits(config).reach):
        warnings.warn(OUTRUNS_RECALL.format(span=span), stacklevel=2)
