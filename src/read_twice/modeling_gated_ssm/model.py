"""Mamba-2, the gated delta rule and their hybrids: the mixers, the block, the backbone and the language model."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init

from read_twice.configuration.gated_ssm import GATED_SSM_TYPES, MAMBA2, GatedSSMConfig
from read_twice.kernels.delta_rule.op import DELTA_RULE, delta_rule
from read_twice.kernels.dispatch import Operator, warn_once
from read_twice.kernels.layer_ops.op import gated, norm
from read_twice.kernels.ssd_scan.op import SSD_SCAN, scan, scan_with_gates
from read_twice.kernels.window_attention.full import FULL_ATTENTION
from read_twice.modeling_gated_ssm.gates import (
    Indices,
    ScalableGate,
    adapter_gates,
    chosen_gates,
    differs_from_stored,
    give_gates,
    other_tags,
    recorded_scales,
    scale_tags,
    set_scales,
)
from read_twice.modeling_gated_ssm.native import NativeDeltaMixer, NativeSSMMixer
from read_twice.runtime.attention import Attention
from read_twice.runtime.backbone import RecurrentBackbone
from read_twice.runtime.block import BlockNames, Mixed, MixerPlace, RecurrentBlock, Shapes
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.causal_lm import RecurrentCausalLM
from read_twice.runtime.classifiers import RecurrentSequenceClassifier, RecurrentTokenClassifier
from read_twice.runtime.layer_states import SSMState
from read_twice.runtime.layers import (
    Constant,
    FusedSwiGLU,
    MLPSettings,
    RMSNorm,
    ShortConv,
    SquaredReLU,
    SwiGLU,
    output_projection,
    project,
)
from read_twice.runtime.layout import Layout
from read_twice.runtime.native_layers import NativeParts
from read_twice.runtime.parts import Gate, RegisteredMixer, changed_gate, new_part
from read_twice.runtime.pretrained import RecurrentPreTrainedModel, register_lora_targets
from read_twice.support.checks import require_positive


class GatedSSMCache(RecurrentCache):
    """Each recurrent layer's convolution tail and state, and each attention layer's keys and values."""

    model_type = "gated_ssm"


class GateBias(ScalableGate):
    """The two offsets of the forget gate, exp(-exp(A_log) softplus(dt + dt_bias)).

    They have a module of their own so that PEFT can train and save them, and "bias" in its name keeps Trainer's weight
    decay off them.
    """

    def __init__(self, config: GatedSSMConfig) -> None:
        super().__init__()
        self.config = config
        self.time_step_limit = config.time_step_limit
        heads, _ = config.head_shape
        self.A_log = nn.Parameter(torch.empty(heads, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(heads, dtype=torch.float32))

    def initialise(self) -> None:
        config = self.config
        heads = torch.empty(self.A_log.shape, dtype=torch.float32, device=self.A_log.device)
        init.copy_(self.A_log, heads.uniform_(1, 16).log() + config.gate_offset)
        step = heads.uniform_(math.log(config.time_step_min), math.log(config.time_step_max)).exp()
        step = step.clamp(min=config.time_step_floor)
        init.copy_(self.dt_bias, step + torch.log(-torch.expm1(-step)))  # the inverse of softplus

    def forward(self, dt: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's step size and each head's decay rate, in float32."""
        step = F.softplus(dt.float() + self.dt_bias)
        if self.time_step_limit is not None:
            step = step.clamp(*self.time_step_limit)
        return step, self.A_log.float().exp()


def new_token_gate(config: GatedSSMConfig) -> Gate | None:
    return None if config.gate is None else new_part(config.gate, Gate.role, config.hidden_size, config.num_heads)


class SSMMixer(nn.Module):
    """Mamba-2. One projection gives z and dt, and through a short convolution x, B and C. Then for each head:

        d_t = softplus(dt_t + dt_bias)        the step size
        a_t = exp(-exp(A_log) d_t)            the forget gate, from 0 to 1
        S_t = a_t S_{t-1} + d_t B_t x_t^T     the state, [state_size, head_dim]
        y_t = C_t^T S_t + D x_t

    The output is out_proj(norm(y * silu(z))). Adding log(s) to A_log raises every gate to the power s, which is the
    lever of "On the Importance of Gating". Some hybrids have that norm before the gate, or none.
    """

    state_kind = "ssm"

    def __init__(self, config: GatedSSMConfig) -> None:
        super().__init__()
        self.heads, width = config.head_shape
        self.groups = config.n_groups
        self.gated_norm = config.gated_norm
        inner = self.heads * width
        group_size = config.n_groups * config.state_size
        self.conv_parts = [inner, group_size, group_size]
        self.projected_parts = [inner, sum(self.conv_parts), self.heads]
        self.state_shapes: Shapes = [
            (config.conv_kernel - 1, sum(self.conv_parts)),
            (self.heads, config.state_size, width),
        ]
        self.multipliers = None
        if config.ssm_multipliers is not None:
            sizes = zip(config.ssm_multipliers, (inner, *self.conv_parts, self.heads), strict=True)
            self.multipliers = Constant([multiplier for multiplier, size in sizes for _ in range(size)])
        self.D = nn.Parameter(torch.empty(self.heads, dtype=torch.float32))
        self.in_proj = nn.Linear(config.hidden_size, sum(self.projected_parts), bias=config.use_bias)
        self.conv1d = ShortConv(sum(self.conv_parts), config.conv_kernel, config.use_conv_bias)
        self.gate_bias = GateBias(config)
        self.token_gate = new_token_gate(config)
        if self.gated_norm != "none":
            self.norm = RMSNorm(inner, config.layer_norm_epsilon, config.n_groups)
        self.out_proj = output_projection(inner, config.hidden_size, config.use_bias, config.num_hidden_layers)

    def initialise(self) -> None:
        init.ones_(self.D)

    def forward(self, x: Tensor, layout: Layout, state: SSMState | None) -> Mixed:
        projected = project(self.in_proj, x)
        if self.multipliers is not None:
            projected = projected * self.multipliers.on(x.device).to(projected.dtype)
        z, inputs, dt = projected.split(self.projected_parts, dim=-1)
        u, tail = self.conv1d(inputs, None if state is None else state.tail, layout)
        if u.dtype == torch.float16:  # a head that hardly forgets outgrows its range, until the norm
            u = u.float()
        values, b, c = u.split(self.conv_parts, dim=-1)
        values = values.unflatten(-1, (self.heads, -1))
        b = b.unflatten(-1, (self.groups, -1))
        c = c.unflatten(-1, (self.groups, -1))
        step, rate = self.gate_bias(dt)
        log_gate = None if self.token_gate is None else changed_gate(self.token_gate, x, -step * rate)
        skip = self.D.float()
        shape = (layout.sequences, self.heads, b.shape[-1], values.shape[-1])
        start = step.new_zeros(shape) if state is None else state.matrix.float()

        def run(part: Layout) -> "tuple[Tensor, SSMState]":
            if log_gate is None:
                output, end = scan(values, step, rate, b, c, skip, start, part.spans_on(values))
            else:
                output, end = scan_with_gates(values, step, log_gate, b, c, skip, start, part.spans_on(values))
            return output, SSMState(part.tail(tail, inputs), end)

        output, after = run(layout)
        return Mixed(project(self.out_proj, self._gate(output.flatten(2), z)), after, lambda part: run(part)[1])

    def _gate(self, y: Tensor, z: Tensor) -> Tensor:
        if self.gated_norm == "after_gate":
            return self.norm(y, z)
        return gated(y if self.gated_norm == "none" else self.norm(y), z).to(z.dtype)

    def native_form(self, parts: NativeParts, width: int) -> NativeSSMMixer:
        return NativeSSMMixer(self, parts.child(self, "gate_bias", GateBias), parts, width)


class DeltaMixer(nn.Module):
    """The gated delta rule (arXiv 2412.06464). A short convolution gives q, k and v, and q and k are scaled to lengths
    of 1 / sqrt(state_size) and 1. Then for each head:

        a_t = exp(-exp(A_log) softplus(dt_t + dt_bias))     the forget gate, as in Mamba-2
        b_t = sigmoid(in_proj_b(x_t))                       how strongly the token writes
        S_t = a_t S_{t-1} + b_t k_t (v_t - a_t S_{t-1}^T k_t)^T
        y_t = S_t^T q_t

    So a token replaces what the state held under its key, where Mamba-2 only adds to it. The output is
    out_proj(norm(y) * silu(z)), with one norm for all the heads.
    """

    state_kind = "ssm"

    def __init__(self, config: GatedSSMConfig) -> None:
        super().__init__()
        self.heads, width = config.head_shape
        self.groups = config.n_groups
        inner = self.heads * width
        size = config.state_size
        key_size = self.groups * size
        self.conv_parts = [2 * key_size, inner]
        self.state_shapes: Shapes = [(config.conv_kernel - 1, sum(self.conv_parts)), (self.heads, size, width)]
        # x / sqrt(sum(x^2) + 1e-6) is an RMS norm with this epsilon, over the root of the size.
        self.unit_eps = 1e-6 / size
        self.unit_scales = Constant([1 / size] * key_size + [size**-0.5] * key_size)

        self.in_proj_qkv = nn.Linear(config.hidden_size, sum(self.conv_parts), bias=False)
        self.in_proj_z = nn.Linear(config.hidden_size, inner, bias=False)
        self.in_proj_b = nn.Linear(config.hidden_size, self.heads, bias=False)
        self.in_proj_a = nn.Linear(config.hidden_size, self.heads, bias=False)
        self.conv1d = ShortConv(sum(self.conv_parts), config.conv_kernel, config.use_conv_bias)
        self.gate_bias = GateBias(config)
        self.token_gate = new_token_gate(config)
        self.norm = RMSNorm(width, config.layer_norm_epsilon)
        self.out_proj = output_projection(inner, config.hidden_size, False, config.num_hidden_layers)

    def forward(self, x: Tensor, layout: Layout, state: SSMState | None) -> Mixed:
        inputs = project(self.in_proj_qkv, x)
        u, tail = self.conv1d(inputs, None if state is None else state.tail, layout)
        qk, v = u.split(self.conv_parts, dim=-1)
        qk = norm(qk, None, self.unit_scales.on(x.device), self.unit_eps, 2 * self.groups)
        q, k = qk.unflatten(-1, (2 * self.groups, -1)).chunk(2, dim=2)
        v = v.unflatten(-1, (self.heads, -1))
        step, rate = self.gate_bias(project(self.in_proj_a, x))
        log_decay = -step * rate
        if self.token_gate is not None:
            log_decay = changed_gate(self.token_gate, x, log_decay)
        beta = project(self.in_proj_b, x).float().sigmoid()
        shape = (layout.sequences, self.heads, k.shape[-1], v.shape[-1])
        start = step.new_zeros(shape) if state is None else state.matrix.float()

        def run(part: Layout) -> "tuple[Tensor, SSMState]":
            output, end = delta_rule(q, k, v, log_decay, beta, start, part.spans_on(v))
            return output, SSMState(part.tail(tail, inputs), end)

        output, after = run(layout)
        z = project(self.in_proj_z, x)
        normed = self.norm(output.flatten(1, 2)).reshape(z.shape)  # each head of each token is a row of the norm
        return Mixed(project(self.out_proj, gated(normed, z)), after, lambda part: run(part)[1])

    def native_form(self, parts: NativeParts, width: int) -> NativeDeltaMixer:
        return NativeDeltaMixer(self, parts.child(self, "gate_bias", GateBias), parts, width)


register_lora_targets(GatedSSMConfig.model_type, r"(.*\.)?layers\.\d+\.\w+\.\w+_(proj(_\w+)?|linear)")
MLPS = {"swiglu": SwiGLU, "fused_swiglu": FusedSwiGLU, "squared_relu": SquaredReLU}
OPERATORS = {
    MAMBA2: [SSD_SCAN],
    "gated_delta": [DELTA_RULE],
    "full_attention": [FULL_ATTENTION],
    "parallel": [SSD_SCAN, FULL_ATTENTION],
    "mlp": [],
}


def new_mixers(config: GatedSSMConfig, kind: str) -> list[tuple[MixerPlace, nn.Module]]:
    names = config.names
    residual = config.residual_multiplier
    if kind == "mlp":
        return []
    if kind not in GATED_SSM_TYPES:
        return [(MixerPlace(names["recurrent"], 1.0, residual), RegisteredMixer(config, kind))]
    if kind == "full_attention":
        return [(MixerPlace(names["attention"], 1.0, residual), Attention(config, config.attention_settings))]
    if kind != "parallel":
        mixer = SSMMixer(config) if kind == MAMBA2 else DeltaMixer(config)
        return [(MixerPlace(names["recurrent"], 1.0, residual), mixer)]
    of_ssm = MixerPlace(names["recurrent"], config.ssm_in_multiplier, residual * config.ssm_out_multiplier)
    of_attention = MixerPlace(
        names["attention"], config.attention_in_multiplier, residual * config.attention_out_multiplier
    )
    return [(of_ssm, SSMMixer(config)), (of_attention, Attention(config, config.attention_settings))]


def new_mlp(config: GatedSSMConfig) -> nn.Module:
    gate_multiplier, output_multiplier = config.mlp_multipliers or (1.0, 1.0)
    settings = MLPSettings(
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        in_bias=config.mlp_bias,
        out_bias=config.mlp_bias,
        branches=2 * config.num_hidden_layers,
        gate_multiplier=gate_multiplier,
        output_multiplier=config.residual_multiplier * output_multiplier,
    )
    return MLPS[config.mlp_type](settings)


def residual_norm(config: GatedSSMConfig) -> RMSNorm:
    return RMSNorm(config.hidden_size, config.layer_norm_epsilon, is_zero_centered=config.zero_centered_norm)


def gated_ssm_block(config: GatedSSMConfig, kind: str) -> RecurrentBlock:
    """One layer of this kind. A plain Mamba-2's has a mixer and no MLP."""
    has_mlp = kind == "mlp" if "mlp" in (config.layer_types or ()) else config.intermediate_size > 0
    names = BlockNames(*(config.names[part] for part in BlockNames._fields))
    mixers = new_mixers(config, kind)
    mlp = new_mlp(config) if has_mlp else None
    return RecurrentBlock(config, functools.partial(residual_norm, config), mixers, mlp, names)


class GatedSSMModel(RecurrentBackbone):
    """The backbone of `GatedSSMForCausalLM`."""

    config_class = GatedSSMConfig
    cache_class = GatedSSMCache
    _keep_in_fp32_modules_strict = ["gate_bias", "mixer.D", "mamba.D"]
    scale_guard: Any = None  # a `ScaleGuard`, if it was loaded from files that transformers' own class reads too

    def __init__(self, config: GatedSSMConfig) -> None:
        """Makes a backbone with random weights; `from_pretrained` loads one.

        Args:
            config: its shape.
        """
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(gated_ssm_block(config, kind) for kind in config.layer_types or ())
        self.norm = residual_norm(config)
        self.stored_scales = config.decay_scales  # those of the checkpoint that an adapter names as its base
        self.post_init()

    @property
    def operators(self) -> tuple[Operator, ...]:  # type: ignore[override]
        """Those that its layers use."""
        return tuple(
            dict.fromkeys(operator for kind in self.config.layer_types for operator in OPERATORS.get(kind, ()))
        )

    def scale_decay(self, scale: float, layers: Indices = None, heads: Indices = None) -> None:
        """Multiplies the decay rate of the chosen layers and heads by `scale`: A_log += log(scale).

        Calls compound, and `config.decay_scales` records the product. States from before the call are refused after it.
        Under PEFT it scales the base and the active adapter. Other adapters keep the scales that they had.

        Args:
            scale: a positive number. Below 1 the model forgets more slowly.
            layers: one index or several, counting all of the model's layers from 0. By default all that have gates.
            heads: likewise, of the heads in those layers.
        """
        require_positive("scale", scale)
        scales = recorded_scales(self.config)
        chosen = chosen_gates(self.config.num_hidden_layers, self.config.gated_layers, scales.shape[1], layers, heads)
        set_scales(self, torch.where(chosen, scales * scale, scales))


class GatedSSMWithHead(RecurrentPreTrainedModel):
    """Gate control, for the language model and the classifiers.

    An adapter is only right with the gates that it was trained on. So where those are not the ones in the base's files,
    the adapter gets copies through PEFT's `modules_to_save`, before it trains and before it is saved.
    transformers' own class for a hybrid would ignore those, so on a base in its format a guard refuses instead.
    """

    config_class = GatedSSMConfig
    cache_class = GatedSSMCache
    backbone_class = GatedSSMModel
    _is_loading_adapter = False
    # PEFT renames an adapter's tensors by this. They may be of Qwen3.5 with images, or of Nemotron's own code.
    _checkpoint_conversion_mapping = {r"^(model\.language_model|backbone)\.": "model."}

    @functools.wraps(GatedSSMModel.scale_decay, assigned=("__doc__",))
    def scale_decay(self, scale: float, layers: Indices = None, heads: Indices = None) -> None:
        if hasattr(self, "peft_config") and self.model.scale_guard is None:
            give_gates(self, list(self.peft_config))  # so that those that are not active keep theirs
        self.model.scale_decay(scale, layers, heads)

    def _give_adapters_scaled_gates(self) -> None:
        if self.model.scale_guard is not None:
            self.model.scale_guard.check()
        elif hasattr(self, "peft_config") and differs_from_stored(self.config, self.model.stored_scales):
            give_gates(self, list(self.peft_config))

    @property
    def model_tags(self) -> list[str]:
        """The tags of its card, and of its adapter's. One gives the decay scale."""
        return [*self.__dict__.get("_tags", ()), *scale_tags(self.config)]

    @model_tags.setter
    def model_tags(self, tags: list[str] | None) -> None:
        self.__dict__["_tags"] = other_tags(tags)

    def add_model_tags(self, tags: list[str] | str) -> None:
        self.model_tags = list(dict.fromkeys([*self.model_tags, *([tags] if isinstance(tags, str) else tags)]))

    def train(self, mode: bool = True) -> Any:
        """As in torch. Every process of a run calls this, where only one saves."""
        if mode:
            self._give_adapters_scaled_gates()
        is_frozen = not any(weight.requires_grad for weight in self.parameters())
        trains_a_prompt = mode and is_frozen and not hasattr(self, "peft_config")
        if trains_a_prompt and differs_from_stored(self.config, self.model.stored_scales):
            warn_once("A learned prompt cannot carry a decay scale. Save the scaled model too, and load it onto that.")
        return super().train(mode)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_loading_adapter:
            self._give_adapters_scaled_gates()
        return super().state_dict(*args, **kwargs)

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        """As in transformers, which lists the tensors while it loads, and would miss new copies in the file."""
        self._is_loading_adapter = True
        try:
            info = super().load_adapter(*args, **kwargs)
        finally:
            self._is_loading_adapter = False
        if any(adapter_gates(self.model, adapter) for adapter in self.peft_config):
            give_gates(self, list(self.peft_config))  # its `set_adapter` asks each copied module for every adapter
        return info


class GatedSSMForCausalLM(GatedSSMWithHead, RecurrentCausalLM):
    """A language model whose forget gates can be offset, scaled and inspected.

    It runs Mamba-2, and the published hybrids Qwen3.5, Granite 4.0-H, Nemotron-H, Falcon-H1 and Bamba.
    """


class GatedSSMForSequenceClassification(GatedSSMWithHead, RecurrentSequenceClassifier):
    """A GatedSSM that classifies or scores each row from its last token, as a reward model does."""


class GatedSSMForTokenClassification(GatedSSMWithHead, RecurrentTokenClassifier):
    """A GatedSSM that classifies each token from what came up to it."""
