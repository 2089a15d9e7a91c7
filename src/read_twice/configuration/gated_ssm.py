"""The configuration of Mamba-2 with gate control."""

from read_twice.configuration.base import RecurrentConfig
from read_twice.support.checks import is_number, require, require_flag, require_integer, require_positive


class GatedSSMConfig(RecurrentConfig):
    """Mamba-2, under the field names of transformers' `Mamba2Config`.

    The defaults are the shape of the 130m model. An impossible value raises a ValueError that names it.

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
        expand: the mixer's width over `hidden_size`.
        num_heads: by default, as many as fill that width.
        head_dim: their width. By default 64, or what `num_heads` leaves.
        state_size: the rows of each head's state.
        n_groups: groups of heads that share what they write and read with. Each is normalised alone.
        conv_kernel: the short convolution's width in tokens.
        use_bias: whether the two projections have biases.
        use_conv_bias: whether the convolution has one.
        layer_norm_epsilon: of every norm.
        time_step_min: the least step size that a new head draws.
        time_step_max: the greatest.
        time_step_floor: a floor under those draws.
        time_step_limit: [low, high], to which every token's step size is clamped.
        gate_offset: added to a new model's `A_log`. Below 0, it forgets more slowly.
        decay_scales: [layers][heads], the product of all calls to `scale_decay`, which writes it.
    """

    model_type = "gated_ssm"
    fingerprint_fields = ("num_heads", "n_groups", "layer_norm_epsilon", "time_step_limit", "decay_scales")

    vocab_size: int = 50288
    hidden_size: int = 768
    num_hidden_layers: int = 24
    expand: int = 2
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
    decay_scales: list[list[float]] | None = None

    @property
    def layer_types(self) -> list[str]:
        """What transformers calls a layer of this kind."""
        return ["linear_attention"] * self.num_hidden_layers

    @property
    def head_shape(self) -> tuple[int, int]:
        """`num_heads` and `head_dim`, which `check` has filled in."""
        assert self.num_heads is not None
        assert self.head_dim is not None
        return self.num_heads, self.head_dim

    def check(self) -> None:
        super().check()
        for name in ("expand", "state_size", "n_groups", "conv_kernel"):
            require_integer(name, getattr(self, name))
        for name in ("use_bias", "use_conv_bias"):
            require_flag(name, getattr(self, name))
        for name in ("layer_norm_epsilon", "time_step_min", "time_step_max"):
            require_positive(name, getattr(self, name))
        require(self.time_step_min <= self.time_step_max, "`time_step_min` must not exceed `time_step_max`.")
        for name in ("time_step_floor", "gate_offset"):
            require(is_number(getattr(self, name)), f"`{name}` must be a finite number.")
        self._check_heads()
        self._check_gates()

    def _check_heads(self) -> None:
        width = self.expand * self.hidden_size
        for name in ("num_heads", "head_dim"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name))
        if self.head_dim is None:
            self.head_dim = 64 if self.num_heads is None else max(1, width // self.num_heads)
        if self.num_heads is None:
            self.num_heads = max(1, width // self.head_dim)
        require(
            self.num_heads * self.head_dim == width,
            f"`num_heads` ({self.num_heads}) times `head_dim` ({self.head_dim}) must equal `expand` times "
            f"`hidden_size` ({width}).",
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
                and len(scales) == self.num_hidden_layers
                and all(isinstance(row, list) and len(row) == self.num_heads for row in scales)
                and all(is_number(scale) and scale > 0 for row in scales for scale in row),
                "`decay_scales` must hold one positive number for each layer and head; `scale_decay` writes it.",
            )
