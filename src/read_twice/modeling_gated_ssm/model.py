"""Mamba-2 with gate control: the mixer, the block, the backbone and the language model."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init

from read_twice.configuration.gated_ssm import GatedSSMConfig
from read_twice.kernels.dispatch import warn_once
from read_twice.kernels.ssd_scan.op import SSD_SCAN, scan
from read_twice.modeling_gated_ssm.gates import (
    Indices,
    ScalableGate,
    adapter_gates,
    chosen_heads,
    differs_from_stored,
    give_gates,
    recorded_scales,
    set_scales,
)
from read_twice.modeling_gated_ssm.native import NativeSSMMixer
from read_twice.runtime.backbone import RecurrentBackbone
from read_twice.runtime.block import Mixed, RecurrentBlock, Shapes
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.causal_lm import RecurrentCausalLM
from read_twice.runtime.classifiers import RecurrentSequenceClassifier, RecurrentTokenClassifier
from read_twice.runtime.layer_states import SSMState
from read_twice.runtime.layers import RMSNorm, ShortConv, output_projection, project
from read_twice.runtime.layout import Layout
from read_twice.runtime.native_layers import NativeParts
from read_twice.runtime.pretrained import RecurrentPreTrainedModel, register_lora_targets
from read_twice.support.checks import require_positive


class GatedSSMCache(RecurrentCache):
    """Each layer's convolution tail and SSM state."""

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


class SSMMixer(nn.Module):
    """Mamba-2. One projection gives z and dt, and through a short convolution x, B and C. Then for each head:

        d_t = softplus(dt_t + dt_bias)        the step size
        a_t = exp(-exp(A_log) d_t)            the forget gate, from 0 to 1
        S_t = a_t S_{t-1} + d_t B_t x_t^T     the state, [state_size, head_dim]
        y_t = C_t^T S_t + D x_t

    The output is out_proj(norm(y * silu(z))). Adding log(s) to A_log raises every gate to the power s, which is the
    lever of "On the Importance of Gating".
    """

    state_kind = "ssm"

    def __init__(self, config: GatedSSMConfig) -> None:
        super().__init__()
        self.heads, width = config.head_shape
        self.groups = config.n_groups
        inner = config.expand * config.hidden_size
        group_size = config.n_groups * config.state_size
        self.conv_parts = [inner, group_size, group_size]
        self.projected_parts = [inner, sum(self.conv_parts), self.heads]
        self.state_shapes: Shapes = [
            (config.conv_kernel - 1, sum(self.conv_parts)),
            (self.heads, config.state_size, width),
        ]
        self.D = nn.Parameter(torch.empty(self.heads, dtype=torch.float32))
        self.in_proj = nn.Linear(config.hidden_size, sum(self.projected_parts), bias=config.use_bias)
        self.conv1d = ShortConv(sum(self.conv_parts), config.conv_kernel, config.use_conv_bias)
        self.gate_bias = GateBias(config)
        self.norm = RMSNorm(inner, config.layer_norm_epsilon, config.n_groups)
        self.out_proj = output_projection(inner, config.hidden_size, config.use_bias, config.num_hidden_layers)

    def initialise(self) -> None:
        init.ones_(self.D)

    def forward(self, x: Tensor, layout: Layout, state: SSMState | None) -> Mixed:
        z, inputs, dt = project(self.in_proj, x).split(self.projected_parts, dim=-1)
        u, tail = self.conv1d(inputs, None if state is None else state.tail, layout)
        values, b, c = u.split(self.conv_parts, dim=-1)
        values = values.unflatten(-1, (self.heads, -1))
        b = b.unflatten(-1, (self.groups, -1))
        c = c.unflatten(-1, (self.groups, -1))
        step, rate = self.gate_bias(dt)
        skip = self.D.float()
        shape = (layout.sequences, self.heads, b.shape[-1], values.shape[-1])
        start = step.new_zeros(shape) if state is None else state.matrix.float()

        def run(part: Layout) -> "tuple[Tensor, SSMState]":
            output, end = scan(values, step, rate, b, c, skip, start, part.spans_on(values))
            return output, SSMState(part.tail(tail, inputs), end)

        output, after = run(layout)
        return Mixed(project(self.out_proj, self.norm(output.flatten(2), z)), after, lambda part: run(part)[1])

    def native_form(self, parts: NativeParts, width: int) -> NativeSSMMixer:
        return NativeSSMMixer(self, parts.child(self, "gate_bias", GateBias), parts, width)


register_lora_targets(GatedSSMConfig.model_type, r".*\.mixer\.(in|out)_proj")


def mamba2_block(config: GatedSSMConfig) -> RecurrentBlock:
    """One layer: a mixer, and no MLP."""
    return RecurrentBlock(config, config.layer_norm_epsilon, SSMMixer(config), mlp=None, norm_name="norm")


class GatedSSMModel(RecurrentBackbone):
    """The backbone of `GatedSSMForCausalLM`."""

    config_class = GatedSSMConfig
    cache_class = GatedSSMCache
    operators = (SSD_SCAN,)
    _keep_in_fp32_modules_strict = ["gate_bias", "mixer.D"]

    def __init__(self, config: GatedSSMConfig) -> None:
        """Makes a backbone with random weights; `from_pretrained` loads one.

        Args:
            config: its shape.
        """
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(mamba2_block(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.stored_scales = config.decay_scales  # those of the checkpoint that an adapter names as its base
        self.post_init()

    def scale_decay(self, scale: float, layers: Indices = None, heads: Indices = None) -> None:
        """Multiplies the decay rate of the chosen layers and heads by `scale`: A_log += log(scale).

        Calls compound, and `config.decay_scales` records the product. States from before the call are refused after it.
        Under PEFT it scales the base and the active adapter. Other adapters keep the scales that they had.

        Args:
            scale: a positive number. Below 1 the model forgets more slowly.
            layers: one index or several, counting from 0. By default all.
            heads: likewise.
        """
        require_positive("scale", scale)
        scales = recorded_scales(self.config)
        set_scales(self, torch.where(chosen_heads(self.config, layers, heads), scales * scale, scales))


class GatedSSMWithHead(RecurrentPreTrainedModel):
    """Gate control, for the language model and the classifiers.

    An adapter is only right with the gates that it was trained on. So where those are not the ones in the base's files,
    the adapter gets copies through PEFT's `modules_to_save`, before it trains and before it is saved.
    """

    config_class = GatedSSMConfig
    cache_class = GatedSSMCache
    backbone_class = GatedSSMModel
    _is_loading_adapter = False

    @functools.wraps(GatedSSMModel.scale_decay, assigned=("__doc__",))
    def scale_decay(self, scale: float, layers: Indices = None, heads: Indices = None) -> None:
        if adapters := list(getattr(self, "peft_config", ())):
            give_gates(self, adapters)  # so that those that are not active keep theirs
        self.model.scale_decay(scale, layers, heads)

    def _give_adapters_scaled_gates(self) -> None:
        if hasattr(self, "peft_config") and differs_from_stored(self.config, self.model.stored_scales):
            give_gates(self, list(self.peft_config))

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
    """A Mamba-2 language model whose forget gates can be offset, scaled and inspected."""


class GatedSSMForSequenceClassification(GatedSSMWithHead, RecurrentSequenceClassifier):
    """A Mamba-2 that classifies or scores each row from its last token, as a reward model does."""


class GatedSSMForTokenClassification(GatedSSMWithHead, RecurrentTokenClassifier):
    """A Mamba-2 that classifies each token from what came up to it."""
