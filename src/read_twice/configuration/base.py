"""The fields and checks that both configurations share."""

from collections.abc import Callable
from typing import Any, ClassVar, cast

from transformers import PreTrainedConfig

from read_twice.support.checks import require, require_flag, require_integer, require_positive

FORMAT_VERSION = 4
MAX_LAYERS = 4096
MIN_SLOTS = 64


class RecurrentConfig(PreTrainedConfig):
    """The shared fields. Each subclass describes them beside its own."""

    keys_to_ignore_at_inference = ["cache", "past_key_values", "ntp_loss", "mlm_loss"]

    # The fields in a saved state's fingerprint. Adding one would make released states unreadable.
    fingerprint_fields: ClassVar[tuple[str, ...]] = ()

    # What a model is, for code that serves both kinds. Only a JRTConfig has other answers. An annotation would make
    # each a field of every config.json.
    slots = encoder_length = mask_token_id = cast("int | None", None)

    foreign_translator: ClassVar[Callable[[str, dict[str, Any]], dict[str, Any]] | None] = None  # set by the root

    format_version: int = FORMAT_VERSION
    vocab_size: int = 50264
    unpadded_vocab_size: int | None = None
    hidden_size: int = 1024
    num_hidden_layers: int = 26
    residual_in_fp32: bool = True
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    tokenizer_id: str | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self.check()
        super().__post_init__(**kwargs)

    @property
    def has_encoder(self) -> bool:
        """Whether any layer reads the prefix non-causally."""
        return False

    @property
    def exact_span(self) -> int | None:
        """In a Transformer that was cut down to windows, the most tokens that any layer attends to exactly."""
        return None

    def validate(self) -> None:
        """transformers calls this when saving. Its own version refuses our `layer_types`."""
        self.check()

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """As in transformers, but it also reads the config.json of the official formats.

        Args:
            config_dict: the file's contents.
            **kwargs: fields to override, and transformers' options.
        """
        if cls.foreign_translator is not None:
            config_dict = cls.foreign_translator(cls.model_type, config_dict)
        return super().from_dict(config_dict, **kwargs)

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """As in transformers, with an official format translated, so that it is not warned of as another model's.

        Args:
            *args: the folder or hub id.
            **kwargs: transformers' options.
        """
        fields, unused = super().get_config_dict(*args, **kwargs)
        return fields if cls.foreign_translator is None else cls.foreign_translator(cls.model_type, fields), unused

    def check(self) -> None:
        """Fills in derived fields and raises a ValueError that names the first impossible one.

        Models call it again, because overrides given to `from_pretrained` are set after construction.
        """
        require_integer("format_version", self.format_version)
        require(
            self.format_version <= FORMAT_VERSION,
            f"This checkpoint has `format_version` {self.format_version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade read-twice.",
        )
        self.format_version = FORMAT_VERSION  # which it has once it is saved again
        for name in ("vocab_size", "hidden_size", "num_hidden_layers"):
            require_integer(name, getattr(self, name))
        require(self.num_hidden_layers <= MAX_LAYERS, f"`num_hidden_layers` must be at most {MAX_LAYERS}.")
        require_positive("initializer_range", self.initializer_range)
        for name in ("residual_in_fp32", "tie_word_embeddings"):
            require_flag(name, getattr(self, name))
        if self.unpadded_vocab_size is not None:
            require_integer("unpadded_vocab_size", self.unpadded_vocab_size)
            require(
                self.unpadded_vocab_size <= self.vocab_size,
                f"`unpadded_vocab_size` ({self.unpadded_vocab_size}) exceeds `vocab_size` ({self.vocab_size}).",
            )


def slots_of(config: PreTrainedConfig) -> int | None:
    """The default of `Reader`'s and `Toolbox`'s `slots`, which only a converted model has."""
    return config.slots if isinstance(config, RecurrentConfig) else None


def has_encoder(config: PreTrainedConfig) -> bool:
    """For any model, ours or not."""
    return isinstance(config, RecurrentConfig) and config.has_encoder
