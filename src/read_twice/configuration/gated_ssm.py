"""The configuration of Mamba-2 with gate control, and of the hybrids that are built on it or on the delta rule."""

import math
from typing import Any

from transformers import PreTrainedConfig

from read_twice.configuration.base import (
    AttentionSettings,
    RecurrentConfig,
    check_key_value_heads,
    check_rotary,
    rotary_rates,
)
from read_twice.support.checks import is_number, require, require_flag, require_integer, require_positive

MAMBA2 = "linear_attention"  # as transformers calls it
GATED_TYPES = (MAMBA2, "gated_delta", "parallel")
ATTENTION_TYPES = ("full_attention", "parallel")
GATED_SSM_TYPES = (*GATED_TYPES, "full_attention", "mlp")
MLP_TYPES = ("swiglu", "fused_swiglu", "squared_relu")
GATED_NORMS = ("after_gate", "before_gate", "none")
MODULE_NAMES = {
    "norm": "norm",
    "recurrent": "mixer",
    "attention": "self_attn",
    "mlp_norm": "post_attention_layernorm",
    "mlp": "mlp",
}
MULTIPLIERS = (
    "embedding_multiplier", "logit_scale", "residual_multiplier", "ssm_in_multiplier", "ssm_out_multiplier",
    "attention_in_multiplier", "attention_out_multiplier",
)  # fmt: skip
# What a hybrid computes depends on these, beside its weights. Each counts in a fingerprint where it is not the default.
HYBRID_SETTINGS = (
    *MULTIPLIERS, "ssm_multipliers", "mlp_multipliers", "mlp_type", "gated_norm", "zero_centered_norm",
    "num_attention_heads", "attention_multiplier", "rope_theta", "partial_rotary_factor", "window_dtype",
)  # fmt: skip


class GatedSSMConfig(RecurrentConfig):
    """Mamba-2, under the field names of transformers' `Mamba2Config`, or a hybrid.

    The defaults are the shape of the 130m Mamba-2. An impossible value raises a ValueError that names it. The fields
    from `layer_types` on are for hybrids, and `from_pretrained` sets them from a published one's config.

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
        expand: a recurrent mixer's width over `hidden_size`. None leaves it to `num_heads` and `head_dim`.
        num_heads: of a recurrent mixer. By default, as many as fill that width.
        head_dim: their width. By default 64, or what `num_heads` leaves.
        state_size: the rows of each head's state, which is the width of the delta rule's keys.
        n_groups: groups of heads that share what they write and read with. Mamba-2 normalises each alone.
        conv_kernel: the short convolution's width in tokens.
        use_bias: whether Mamba-2's two projections have biases.
        use_conv_bias: whether the convolution has one.
        layer_norm_epsilon: of every norm.
        time_step_min: the least step size that a new head draws.
        time_step_max: the greatest.
        time_step_floor: a floor under those draws.
        time_step_limit: [low, high], to which every token's step size is clamped.
        gate_offset: added to a new model's `A_log`. Below 0, it forgets more slowly.
        gate: the name of a registered `Gate`, which changes every token's forget gate.
        decay_scales: [layers with gates][heads], the product of all calls to `scale_decay`, which writes it.
        layer_types: each layer's mixer: "linear_attention" (Mamba-2, the default), "gated_delta", "full_attention",
            "parallel" (Mamba-2 and attention, added), "mlp" (none), or a registered `Mixer`.
        intermediate_size: the MLP's width. Every layer ends in one, unless this is 0 or there are "mlp" layers.
        mlp_type: "swiglu", "fused_swiglu" (one projection gives the gates, then the values) or "squared_relu".
        mlp_bias: whether its projections have biases.
        gated_norm: whether Mamba-2 normalises its output "after_gate", "before_gate", or has "none".
        zero_centered_norm: whether the norms outside recurrent mixers multiply by one plus their weight.
        num_attention_heads: of queries. By default, as many as fill `hidden_size`.
        num_key_value_heads: by default as many.
        attention_head_dim: their width.
        attention_bias: whether attention's projections have biases.
        attention_multiplier: of the scores. By default one over the root of their width.
        attention_output_gate: whether `q_proj` also gives a sigmoid gate for each head's output.
        use_qk_norm: whether each query and key is normalised.
        rope_theta: the base of the rotary positions.
        partial_rotary_factor: the share of each attention head that they turn. 0 means no positions.
        window_dtype: "bfloat16" halves attention's keys and values.
        embedding_multiplier: of the embeddings, but not of a tied head.
        logit_scale: of the logits.
        residual_multiplier: of every mixer's and MLP's output.
        ssm_in_multiplier: of Mamba-2's input in a "parallel" layer.
        ssm_out_multiplier: of its output there.
        attention_in_multiplier: of attention's input there.
        attention_out_multiplier: of its output there.
        ssm_multipliers: of Mamba-2's z, x, B, C and dt, straight after their projection.
        mlp_multipliers: of an MLP's gates, and of its output.
        module_names: other names for a layer's "norm", "recurrent", "attention", "mlp_norm" and "mlp". A published
            model keeps its own, so that one adapter fits both this class and transformers'.
        family_config: the config.json that it was read from, for `read-twice convert --to`.
        max_position_embeddings: the longest prompt, which only a published hybrid has.
        slots: the default `slots` of `Reader` and `Toolbox`, if `read-twice convert` was given one.
    """

    model_type = "gated_ssm"

    vocab_size: int = 50288
    hidden_size: int = 768
    num_hidden_layers: int = 24
    expand: int | None = 2
    num_heads: int | None = None
    head_dim: int | None = None
    state_size: int = 128
    n_groups: int = 1
    conv_kernel: int = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    layer_norm_epsilon: float = 1e-5
    time_step_min: float = 0.001
    time_step_max: float = 0.1
    time_step_floor: float = 0.0001
    time_step_limit: list[float] | None = None
    gate_offset: float = 0.0
    gate: str | None = None
    decay_scales: list[list[float]] | None = None

    layer_types: list[str] | None = None
    intermediate_size: int = 0
    mlp_type: str = "swiglu"
    mlp_bias: bool = False
    gated_norm: str = "after_gate"
    zero_centered_norm: bool = False

    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    attention_head_dim: int = 64
    attention_bias: bool = False
    attention_multiplier: float | None = None
    attention_output_gate: bool = False
    use_qk_norm: bool = False
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 0.0
    window_dtype: str | None = None

    embedding_multiplier: float = 1.0
    logit_scale: float = 1.0
    residual_multiplier: float = 1.0
    ssm_in_multiplier: float = 1.0
    ssm_out_multiplier: float = 1.0
    attention_in_multiplier: float = 1.0
    attention_out_multiplier: float = 1.0
    ssm_multipliers: list[float] | None = None
    mlp_multipliers: list[float] | None = None

    module_names: dict[str, str] | None = None
    family_config: dict[str, Any] | None = None

    @property
    def fingerprint_fields(self) -> tuple[str, ...]:  # type: ignore[override]
        """The fields in a saved state's fingerprint. A new one may count only in models that use it."""
        in_use = [name for name in (*HYBRID_SETTINGS, "gate") if getattr(self, name) != getattr(GatedSSMConfig, name)]
        return "num_heads", "n_groups", "layer_norm_epsilon", "time_step_limit", "decay_scales", *in_use

    @property
    def family(self) -> str | None:
        """The `model_type` of the published hybrid that it was read from, if any."""
        return None if self.family_config is None else self.family_config.get("model_type")

    @property
    def gated_layers(self) -> list[int]:
        """The indices of the layers that have forget gates."""
        return [index for index, kind in enumerate(self.layer_types or ()) if kind in GATED_TYPES]

    @property
    def has_attention(self) -> bool:
        """Whether some layer keeps every token, so that the state grows."""
        return any(kind in ATTENTION_TYPES for kind in self.layer_types or ())

    @property
    def names(self) -> dict[str, str]:
        """`module_names`, with the defaults filled in."""
        return MODULE_NAMES | (self.module_names or {})

    @property
    def attention_settings(self) -> AttentionSettings:
        """The shape of every attention layer."""
        assert self.num_attention_heads is not None
        return AttentionSettings(
            heads=self.num_attention_heads,
            key_value_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.attention_head_dim,
            window=None,
            rotary_rates=rotary_rates(self.rope_theta, int(self.partial_rotary_factor * self.attention_head_dim)),
            in_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm_eps=self.layer_norm_epsilon if self.use_qk_norm else None,
            zero_centered_norm=self.zero_centered_norm,
            score_scale=self.attention_multiplier,
            is_gated=self.attention_output_gate,
        )

    @property
    def head_shape(self) -> tuple[int, int]:
        """`num_heads` and `head_dim`, which `check` has filled in."""
        assert self.num_heads is not None
        assert self.head_dim is not None
        return self.num_heads, self.head_dim

    def check(self) -> None:
        super().check()
        for name in ("state_size", "n_groups", "conv_kernel"):
            require_integer(name, getattr(self, name))
        for name in ("use_bias", "use_conv_bias", "mlp_bias", "zero_centered_norm"):
            require_flag(name, getattr(self, name))
        for name in ("layer_norm_epsilon", "time_step_min", "time_step_max"):
            require_positive(name, getattr(self, name))
        require(self.time_step_min <= self.time_step_max, "`time_step_min` must not exceed `time_step_max`.")
        for name in ("time_step_floor", "gate_offset"):
            require(is_number(getattr(self, name)), f"`{name}` must be a finite number.")
        self._check_layers()
        self._check_heads()
        self._check_gates()
        self._check_multipliers()
        if self.has_attention:
            self._check_attention()
        require(self.has_attention or not self.window_dtype, "`window_dtype` is for a model with attention layers.")
        self._check_context()

    def _check_layers(self) -> None:
        depth = self.num_hidden_layers
        kinds = self.layer_types
        is_listed = isinstance(kinds, list | tuple)
        if kinds is None or (is_listed and all(kind == MAMBA2 for kind in kinds)):
            kinds = [MAMBA2] * depth  # so that a plain Mamba-2's depth can be changed alone
        require(
            isinstance(kinds, list | tuple) and len(kinds) == depth,
            f"`layer_types` must be a list with one entry for each of the {depth} `num_hidden_layers`, not {kinds!r}.",
        )
        self.layer_types = list(kinds)
        for kind in kinds:
            self._check_part(kind, "layer_types", GATED_SSM_TYPES)
        self._check_part(self.gate, "gate", (None,))
        require(self.gated_layers, f"`layer_types` needs a layer with forget gates: {', '.join(GATED_TYPES)}.")
        require_integer("intermediate_size", self.intermediate_size, minimum=1 if "mlp" in kinds else 0)
        for name, choices in (("mlp_type", MLP_TYPES), ("gated_norm", GATED_NORMS)):
            given = getattr(self, name)
            require(given in choices, f"`{name}` must be one of {', '.join(choices)}, not {given!r}.")
        names = self.module_names or {}
        require(
            isinstance(names, dict)
            and names.keys() <= MODULE_NAMES.keys()
            and all(isinstance(name, str) and name.isidentifier() for name in names.values()),
            f"`module_names` must give plain names to some of {', '.join(MODULE_NAMES)}, not {names!r}.",
        )
        require(isinstance(self.family_config or {}, dict), "`family_config` must hold the fields of a config.json.")

    def _check_attention(self) -> None:
        require_integer("attention_head_dim", self.attention_head_dim)
        if self.num_attention_heads is None:
            self.num_attention_heads = max(1, self.hidden_size // self.attention_head_dim)
        require_integer("num_attention_heads", self.num_attention_heads)
        if self.num_key_value_heads is not None:
            check_key_value_heads(self.num_key_value_heads, self.num_attention_heads)
        check_rotary(self.rope_theta, self.partial_rotary_factor, self.attention_head_dim, "attention_head_dim")
        for name in ("attention_bias", "attention_output_gate", "use_qk_norm"):
            require_flag(name, getattr(self, name))
        if self.attention_multiplier is not None:
            require_positive("attention_multiplier", self.attention_multiplier)

    def _check_multipliers(self) -> None:
        for name in MULTIPLIERS:
            require(is_number(getattr(self, name)), f"`{name}` must be a finite number.")
        for name, count in (("ssm_multipliers", 5), ("mlp_multipliers", 2)):
            values = getattr(self, name)
            is_sound = isinstance(values, list | tuple) and len(values) == count and all(map(is_number, values))
            require(values is None or is_sound, f"`{name}` must list {count} finite numbers, not {values!r}.")

    def _check_heads(self) -> None:
        for name in ("expand", "num_heads", "head_dim"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name))
        if self.expand is None:
            require(None not in (self.num_heads, self.head_dim), "Without `expand`, give `num_heads` and `head_dim`.")
        width = self.expand * self.hidden_size if self.expand else math.prod(self.head_shape)
        if self.head_dim is None:
            self.head_dim = 64 if self.num_heads is None else max(1, width // self.num_heads)
        if self.num_heads is None:
            self.num_heads = max(1, width // self.head_dim)
        require(
            self.num_heads * self.head_dim == width,
            f"`num_heads` ({self.num_heads}) times `head_dim` ({self.head_dim}) must equal `expand` times "
            f"`hidden_size` ({width}). Or set `expand` to None.",
        )
        require(
            self.num_heads % self.n_groups == 0,
            f"`num_heads` ({self.num_heads}) must be a multiple of `n_groups` ({self.n_groups}).",
        )

    def _check_gates(self) -> None:
        if (limit := self.time_step_limit) is not None:
            require(
                isinstance(limit, list | tuple)
                and len(limit) == 2
                and all(isinstance(bound, int | float) for bound in limit)
                and 0 <= limit[0] <= limit[1],
                f"`time_step_limit` must be [low, high] with 0 <= low <= high, not {limit!r}.",
            )
            self.time_step_limit = None if list(limit) == [0, float("inf")] else [float(bound) for bound in limit]
        if (scales := self.decay_scales) is not None:
            require(
                isinstance(scales, list)
                and len(scales) == len(self.gated_layers)
                and all(isinstance(row, list) and len(row) == self.num_heads for row in scales)
                and all(is_number(scale) and scale > 0 for row in scales for scale in row),
                "`decay_scales` must hold one positive number for each gated layer and head; `scale_decay` writes it.",
            )


def is_hybrid(config: PreTrainedConfig) -> bool:
    """Whether any model is a GatedSSM with attention layers."""
    return isinstance(config, GatedSSMConfig) and config.has_attention
