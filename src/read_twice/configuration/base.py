"""The fields and checks that both configurations share."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

from transformers import PreTrainedConfig

from read_twice.configuration.registry import require_part
from read_twice.support.checks import is_number, require, require_flag, require_integer, require_positive

FORMAT_VERSION = 4
MAX_LAYERS = 4096
MIN_SLOTS = 64

# `Trainer` resumes by reading config.json as a plain `PreTrainedConfig`, which refuses others under `layer_types`.
TRANSFORMERS_LAYER_TYPES = frozenset({"conv", "linear_attention", "sliding_attention", "full_attention"})
OWN_LAYER_TYPES_KEY = "layers_block_type"


@dataclass(frozen=True)
class AttentionSettings:
    """A softmax attention layer of either model.

    Attributes:
        heads: of queries.
        key_value_heads: each is shared by consecutive heads of queries.
        head_dim: the width of both.
        window: the tokens that a query sees, its own included, or None for all.
        rotary_rates: the angle for each position, of each pair of components that turns.
        in_bias: whether queries, keys and values have biases.
        out_bias: whether the output has one.
        qk_norm_eps: of a norm on each query and key, or None if there is none.
        zero_centered_norm: whether those norms multiply by one plus their weight.
        score_scale: what multiplies the scores, or None for 1 / sqrt(head_dim).
        is_gated: whether each head's output has a sigmoid gate, which comes from `q_proj` after that head's query.
    """

    heads: int
    key_value_heads: int
    head_dim: int
    window: int | None
    rotary_rates: Sequence[float]
    in_bias: bool
    out_bias: bool
    qk_norm_eps: float | None
    zero_centered_norm: bool = False
    score_scale: float | None = None
    is_gated: bool = False


def rotary_rates(theta: float, width: int) -> list[float]:
    """Components m and m + width / 2 of each head turn by position * theta^(-2m / width)."""
    return [theta ** (-component / width) for component in range(0, width, 2)]


def check_rotary(theta: Any, factor: Any, head_dim: int, head_dim_name: str) -> None:
    require_positive("rope_theta", theta)
    require(is_number(factor) and 0 <= factor <= 1, f"`partial_rotary_factor` must be in [0, 1], not {factor!r}.")
    require(
        int(factor * head_dim) % 2 == 0,
        f"`{head_dim_name}` ({head_dim}) times `partial_rotary_factor` ({factor}) must be even: rotary positions turn "
        "pairs of components.",
    )


def check_key_value_heads(groups: Any, heads: int) -> None:
    require_integer("num_key_value_heads", groups)
    require(heads % groups == 0, f"`num_key_value_heads` ({groups}) must divide `num_attention_heads` ({heads}).")


class RecurrentConfig(PreTrainedConfig):
    """The shared fields. Each subclass describes them beside its own."""

    keys_to_ignore_at_inference = ["cache", "past_key_values", "ntp_loss", "mlm_loss"]

    # The fields in a saved state's fingerprint. Adding one would make released states unreadable.
    fingerprint_fields: ClassVar[tuple[str, ...]] = ()

    # What a model is, for code that serves both kinds. Only one of them has other answers. An annotation would make
    # each a field of every config.json.
    slots = encoder_length = mask_token_id = cast("int | None", None)
    window_dtype = cast("str | None", None)
    embedding_multiplier = logit_scale = 1.0

    foreign_translator: ClassVar[Callable[[str, dict[str, Any]], dict[str, Any]] | None] = None  # set by the root

    format_version: int = FORMAT_VERSION
    vocab_size: int = 50264
    unpadded_vocab_size: int | None = None
    hidden_size: int = 1024
    num_hidden_layers: int = 26
    layer_types: list[str] | None = None
    residual_in_fp32: bool = True
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    tokenizer_id: str | None = None
    custom_code: dict[str, Any] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        saved_layer_types = kwargs.pop(OWN_LAYER_TYPES_KEY, None)
        if self.layer_types is None:
            self.layer_types = saved_layer_types
        self.check()  # fills in `layer_types`
        layer_types = self.layer_types
        super().__post_init__(**kwargs)
        self.layer_types = layer_types  # some transformers releases take "conv" for an old name of another type

    def to_diff_dict(self) -> dict[str, Any]:
        """The contents of config.json."""
        fields = super().to_diff_dict()
        if not TRANSFORMERS_LAYER_TYPES.issuperset(self.layer_types or ()):
            fields[OWN_LAYER_TYPES_KEY] = fields.pop("layer_types")
        return fields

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
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        """As in transformers, in a saved folder's copy of this code. The package writes a model's code itself.

        Args:
            auto_class: the Auto class that loads it.
        """
        if cls.foreign_translator is None:
            super().register_for_auto_class(auto_class)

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

    def _check_part(self, name: Any, field: str, built_in: tuple[Any, ...]) -> None:
        """A checkpoint's own parts are registered only when its model is loaded."""
        custom = self.custom_code or {}
        is_described = isinstance(custom, dict) and isinstance(custom.get("parts", {}), dict)
        require(is_described, "`custom_code` is damaged; only `save_pretrained` should write it.")
        require_part(name, field, (*built_in, *custom.get("parts", ())))

    def without_seams(self) -> Any:
        """A copy that names no feature map or gate of the user's."""
        plain = copy.deepcopy(self)
        for field in ("feature_map", "gate"):
            if hasattr(type(self), field):
                setattr(plain, field, getattr(type(self), field))
        return plain

    def _check_context(self) -> None:
        """Checks the fields of a model with softmax attention."""
        require(
            self.window_dtype in (None, "bfloat16"), f'`window_dtype` is "bfloat16" or None, not {self.window_dtype!r}.'
        )
        if (context := getattr(self, "max_position_embeddings", None)) is not None:
            require_integer("max_position_embeddings", context)
        if self.slots is not None:
            require_integer("slots", self.slots, MIN_SLOTS)
            most = self.exact_span or context or self.slots
            require(self.slots <= most, f"This model attends to at most {most:,} tokens; lower `slots` to that.")


def slots_of(config: PreTrainedConfig) -> int | None:
    """The default of `Reader`'s and `Toolbox`'s `slots`, which `read-twice convert` sets."""
    return config.slots if isinstance(config, RecurrentConfig) else None


def has_encoder(config: PreTrainedConfig) -> bool:
    """For any model, ours or not."""
    return isinstance(config, RecurrentConfig) and config.has_encoder
