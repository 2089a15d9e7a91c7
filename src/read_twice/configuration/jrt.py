"""The configuration of JRT and Based models."""

from dataclasses import dataclass
from typing import Any

from read_twice.configuration.base import (
    AttentionSettings,
    RecurrentConfig,
    check_key_value_heads,
    check_rotary,
    rotary_rates,
)
from read_twice.support.checks import is_number, require, require_flag, require_integer, require_positive

SOFTMAX_TYPES = ("sliding_attention", "full_attention", "hybrid_attention")
LAYER_TYPES = ("conv", "linear_attention", *SOFTMAX_TYPES)
DEFAULT_PATTERN = ("conv", "linear_attention", "sliding_attention", "conv", "conv")
MIXER_FIELDS = (
    "conv_size",
    "conv_kernel",
    "conv_bias",
    "sliding_window",
    "linear_num_heads",
    "linear_head_dim",
    "feature_dim",
    "linear_log_decay",
    "use_encoder",
    "use_official_mask",
)
PER_LAYER_FIELDS = (*MIXER_FIELDS, "use_linear_branch")
HYBRID_FIELDS = ("use_linear_branch", "num_key_value_heads", "num_sink_tokens", "rope_frequencies")
MAX_FEATURE_DIM = 128
TAYLOR = "taylor"


@dataclass(frozen=True)
class LayerSettings:
    """One layer's type and sizes: the config's fields of the same names, after `layer_overrides` and defaults.

    A width that no layer of the model uses may be 0.
    """

    type: str
    conv_size: int
    conv_kernel: int
    conv_bias: bool
    sliding_window: int
    head_dim: int
    key_value_heads: int
    linear_num_heads: int
    linear_head_dim: int
    feature_dim: int
    linear_log_decay: list[float] | None
    use_encoder: bool
    use_official_mask: bool
    use_linear_branch: bool


class JRTConfig(RecurrentConfig):
    """A stack of gated convolutions, prefix linear attention and softmax attention.

    The defaults are the shape of the paper's 360M model. An impossible value raises a ValueError that names it.

    Args:
        format_version: of the checkpoint; a newer one than this release knows is refused.
        vocab_size: rows of the embedding and of the head.
        unpadded_vocab_size: ids from here up only pad the vocabulary, and are never generated.
        hidden_size: the width of the residual stream.
        num_hidden_layers: at most 4,096.
        residual_in_fp32: whether that stream stays float32 in a narrower model.
        initializer_range: the standard deviation of new weights.
        tie_word_embeddings: whether the head is the embedding.
        use_cache: whether `forward` returns a state outside training.
        bos_token_id: as in transformers.
        eos_token_id: as in transformers.
        pad_token_id: as in transformers.
        tokenizer_id: the tokenizer to fetch if the checkpoint has none.
        custom_code: written by `save_pretrained`: where a subclass or a registered part is in the folder.
        layer_types: for each layer "conv", "linear_attention", "sliding_attention", "full_attention", or a
            distilled model's "hybrid_attention", or a registered `Mixer`. By default conv, linear, sliding, conv,
            conv, repeated.
        layer_overrides: one dictionary a layer, which may set the fields marked * below.
        rms_norm_eps: of every norm.
        intermediate_size: of the SwiGLU MLP. By default twice `hidden_size`; 0 leaves the MLP out.
        mlp_in_bias: whether the MLP's two input projections have biases.
        mlp_out_bias: whether its output projection has one.
        conv_size: * the gated convolution's channels. By default twice `hidden_size`.
        conv_kernel: * its width in tokens.
        conv_bias: * whether its projections have biases.
        num_attention_heads: of softmax attention.
        head_dim: their width. By default `hidden_size` over their number.
        sliding_window: * the keys that a query sees, its own included. The official `window_size` 256 is 129.
        rope_theta: the base of the rotary positions.
        partial_rotary_factor: the share of each head that they turn.
        attention_bias: whether the query, key and value projections have biases.
        attention_out_bias: whether the output projection has one.
        num_key_value_heads: softmax attention's groups of heads. By default one for each head.
        num_sink_tokens: hybrid attention: how many first tokens stay visible.
        rope_frequencies: one rate for each rotary pair, in place of `rope_theta`'s.
        use_linear_branch: * hybrid attention: false leaves only the window and the sinks.
        use_qk_norm: whether each head's queries and keys are normalised, as in Qwen3.
        window_dtype: "bfloat16" halves the memory of a converted model's keys and values. By default they are float32.
        slots: the default of `Reader`'s and `Toolbox`'s `slots`. It changes nothing in the layers.
        linear_num_heads: * of linear attention. By default `num_attention_heads`.
        linear_head_dim: * their width. By default `hidden_size` over their number.
        feature_dim: * the width of their queries and keys, at most 128. The state grows with its square.
        feature_map: of "linear_attention" layers: the paper's "taylor", or the name of a registered `FeatureMap`.
        linear_log_decay: * Based's fixed decay, one logarithm a head.
        use_encoder: * whether the prefix is read non-causally. False gives Based.
        encoder_length: the cap on a prefix; None means none.
        use_official_mask: * whether a layer reads `official_mask`.
        prefix_pad_token_id: what `prefix_strategy="left_pad"` pads with.
        mask_token_id: what hides a prefix token in training. It is never generated.
        mlm_weight: of the loss on those tokens, beside the next-token loss.
        max_position_embeddings: the longest prompt, which only a converted model has: its teacher's context.
    """

    model_type = "jrt"

    layer_types: list[str] | None = None
    layer_overrides: list[dict[str, Any]] | None = None
    rms_norm_eps: float = 1e-5

    intermediate_size: int | None = None
    mlp_in_bias: bool = False
    mlp_out_bias: bool = False

    conv_size: int | None = None
    conv_kernel: int = 3
    conv_bias: bool = True

    num_attention_heads: int = 16
    head_dim: int | None = None
    sliding_window: int = 129
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0
    attention_bias: bool = False
    attention_out_bias: bool = False

    num_key_value_heads: int | None = None
    num_sink_tokens: int = 4
    rope_frequencies: list[float] | None = None
    use_linear_branch: bool = True
    use_qk_norm: bool = False
    window_dtype: str | None = None

    slots: int | None = None

    linear_num_heads: int | None = None
    linear_head_dim: int | None = None
    feature_dim: int = 16
    feature_map: str = TAYLOR
    linear_log_decay: list[float] | None = None

    use_encoder: bool = True
    encoder_length: int | None = 1024
    use_official_mask: bool = True
    prefix_pad_token_id: int | None = None
    mask_token_id: int | None = None
    mlm_weight: float = 0.25

    @property
    def fingerprint_fields(self) -> tuple[str, ...]:  # type: ignore[override]
        """The fields in a saved state's fingerprint. A new one may count only in models that use it."""
        shape = "layer_types", "layer_overrides", "num_attention_heads", "rope_theta", "partial_rotary_factor"
        hybrid = HYBRID_FIELDS if "hybrid_attention" in (self.layer_types or ()) else ()
        optional = ["use_qk_norm", "window_dtype"]
        if getattr(self, "selection_heads", None):  # a checkpoint of format 2 or 3, whose saved states count these
            optional[1:1] = "slots", "selection_heads", "prompt_format"
        if not hybrid:
            optional.append("rope_frequencies")
        if self.feature_map != TAYLOR:
            optional.append("feature_map")
        in_use = [name for name in optional if getattr(self, name)]
        return *shape, "rms_norm_eps", "encoder_length", *MIXER_FIELDS, *hybrid, *in_use

    def for_layer(self, index: int) -> LayerSettings:
        """The type and the mixer settings of one layer, with its `layer_overrides` applied.

        Args:
            index: the layer, counting from 0.
        """
        assert self.layer_types is not None
        settings = {name: getattr(self, name) for name in PER_LAYER_FIELDS}
        settings |= self.layer_overrides[index] if self.layer_overrides else {}
        settings["linear_head_dim"] = settings["linear_head_dim"] or 0
        groups = self.num_key_value_heads or self.num_attention_heads
        return LayerSettings(self.layer_types[index], head_dim=self.head_dim or 0, key_value_heads=groups, **settings)

    def attention_settings(self, layer: LayerSettings) -> AttentionSettings:
        """The shape of one layer's softmax attention.

        Args:
            layer: as `for_layer` gives it.
        """
        return AttentionSettings(
            heads=self.num_attention_heads,
            key_value_heads=layer.key_value_heads,
            head_dim=layer.head_dim,
            window=None if layer.type == "full_attention" else layer.sliding_window,
            rotary_rates=self.rope_frequencies or rotary_rates(self.rope_theta, self.rotary_dim),
            in_bias=self.attention_bias,
            out_bias=self.attention_out_bias,
            qk_norm_eps=self.rms_norm_eps if self.use_qk_norm else None,
        )

    @property
    def has_encoder(self) -> bool:
        layers = map(self.for_layer, range(self.num_hidden_layers))
        return any(_has_linear_state(layer) and layer.use_encoder for layer in layers)

    @property
    def exact_span(self) -> int | None:
        if set(self.layer_types or ()) != {"hybrid_attention"}:
            return None
        windows = (self.for_layer(index).sliding_window for index in range(self.num_hidden_layers))
        return max(windows) + self.num_sink_tokens

    @property
    def rotary_dim(self) -> int:
        """How many components of each attention head the rotary positions turn."""
        return int(self.partial_rotary_factor * (self.head_dim or 0))

    def check(self) -> None:
        super().check()
        self._check_layout()
        self._derive_sizes()
        require_integer("intermediate_size", self.intermediate_size, minimum=0)
        require_positive("rms_norm_eps", self.rms_norm_eps)
        for name in ("mlp_in_bias", "mlp_out_bias", "attention_bias", "attention_out_bias"):
            require_flag(name, getattr(self, name))
        if self.encoder_length is not None:
            require_integer("encoder_length", self.encoder_length)
        require(is_number(self.mlm_weight) and self.mlm_weight >= 0, "`mlm_weight` must be a number of at least 0.")
        for name in ("prefix_pad_token_id", "mask_token_id"):
            if (token := getattr(self, name)) is not None:
                require_integer(name, token, minimum=0)
                require(token < self.vocab_size, f"`{name}` ({token}) must be below `vocab_size` ({self.vocab_size}).")
        checks = {"conv": _check_conv, "linear_attention": _check_linear}
        checks |= dict.fromkeys(SOFTMAX_TYPES, self._check_softmax) | {"hybrid_attention": self._check_hybrid}
        for layer in map(self.for_layer, range(self.num_hidden_layers)):
            if layer.type in checks:
                checks[layer.type](layer)
        self._check_part(self.feature_map, "feature_map", (TAYLOR,))
        is_used = self.feature_map == TAYLOR or "linear_attention" in (self.layer_types or ())
        require(is_used, '`feature_map` is for a model with "linear_attention" layers.')
        require_flag("use_qk_norm", self.use_qk_norm)
        self._check_context()
        for name in ("use_qk_norm", "window_dtype"):
            require(
                not getattr(self, name) or set(self.layer_types or ()) <= set(SOFTMAX_TYPES),
                f"`{name}` is for a converted model, which has softmax attention in every layer.",
            )

    def _check_layout(self) -> None:
        depth = self.num_hidden_layers
        if self.layer_types is None:
            self.layer_types = [DEFAULT_PATTERN[index % len(DEFAULT_PATTERN)] for index in range(depth)]
        for name in ("layer_types", "layer_overrides"):
            value = getattr(self, name)
            require(
                value is None or (isinstance(value, list | tuple) and len(value) == depth),
                f"`{name}` must be a list with one entry for each of the {depth} `num_hidden_layers`, not {value!r}.",
            )
        self.layer_types = list(self.layer_types)
        for kind in self.layer_types:
            self._check_part(kind, "layer_types", LAYER_TYPES)
        for overrides in self.layer_overrides or ():
            require(
                isinstance(overrides, dict) and set(overrides) <= set(PER_LAYER_FIELDS),
                f"`layer_overrides` holds {overrides!r}; a layer can set {', '.join(PER_LAYER_FIELDS)}.",
            )

    def _derive_sizes(self) -> None:
        assert self.layer_types is not None
        if self.intermediate_size is None:
            self.intermediate_size = 2 * self.hidden_size
        if self.conv_size is None:
            self.conv_size = 2 * self.hidden_size
        if self.linear_num_heads is None:
            self.linear_num_heads = self.num_attention_heads
        for kind, size, count in (
            ("sliding_attention", "head_dim", "num_attention_heads"),
            ("full_attention", "head_dim", "num_attention_heads"),
            ("hybrid_attention", "head_dim", "num_attention_heads"),
            ("linear_attention", "linear_head_dim", "linear_num_heads"),
        ):
            require_integer(count, heads := getattr(self, count))
            if kind in self.layer_types and getattr(self, size) is None:
                require(
                    self.hidden_size % heads == 0,
                    f"`hidden_size` ({self.hidden_size}) is not a multiple of `{count}` ({heads}; linear attention "
                    f"defaults to `num_attention_heads`). Change one of them, or set `{size}`.",
                )
                setattr(self, size, self.hidden_size // heads)

    def _check_softmax(self, layer: LayerSettings) -> None:
        require_integer("sliding_window", layer.sliding_window)
        require_integer("head_dim", self.head_dim)
        check_rotary(self.rope_theta, self.partial_rotary_factor, layer.head_dim, "head_dim")
        if self.num_key_value_heads is not None:
            check_key_value_heads(self.num_key_value_heads, self.num_attention_heads)
        if (rates := self.rope_frequencies) is not None:
            require(
                isinstance(rates, list | tuple) and 2 * len(rates) == self.rotary_dim and all(map(is_number, rates)),
                f"`rope_frequencies` must list one number for each of the {self.rotary_dim // 2} rotary pairs.",
            )

    def _check_hybrid(self, layer: LayerSettings) -> None:
        self._check_softmax(layer)
        require_integer("num_sink_tokens", self.num_sink_tokens, minimum=0)
        require_flag("use_linear_branch", layer.use_linear_branch)
        require(layer.linear_log_decay is None, "`hybrid_attention` layers take no `linear_log_decay`.")
        _check_features(layer)


def _has_linear_state(layer: LayerSettings) -> bool:
    return layer.type == "linear_attention" or (layer.type == "hybrid_attention" and layer.use_linear_branch)


def _check_conv(layer: LayerSettings) -> None:
    require_integer("conv_size", layer.conv_size)
    require_integer("conv_kernel", layer.conv_kernel)
    require_flag("conv_bias", layer.conv_bias)


def _check_features(layer: LayerSettings) -> None:
    require_integer("feature_dim", layer.feature_dim)
    require(
        layer.feature_dim <= MAX_FEATURE_DIM,
        f"`feature_dim` must be at most {MAX_FEATURE_DIM}: the state grows with its square.",
    )
    require_flag("use_encoder", layer.use_encoder)


def _check_linear(layer: LayerSettings) -> None:
    for name in ("linear_num_heads", "linear_head_dim"):
        require_integer(name, getattr(layer, name))
    _check_features(layer)
    require_flag("use_official_mask", layer.use_official_mask)
    if (decay := layer.linear_log_decay) is not None:
        require(
            isinstance(decay, list | tuple)
            and len(decay) == layer.linear_num_heads
            and all(is_number(rate) and rate <= 0 for rate in decay),
            f"`linear_log_decay` must list one number of at most 0 for each of the {layer.linear_num_heads} heads.",
        )
        require(not layer.use_encoder, "`linear_log_decay` needs `use_encoder=False`: a prefix has no order to decay.")
