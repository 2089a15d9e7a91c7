"""The Mamba-2 mixer and its forget gate."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init

from read_twice.configuration.gated_ssm import GatedSSMConfig
from read_twice.core.block import Mixed, Shapes
from read_twice.core.layers import RMSNorm, ShortConv, output_projection, project
from read_twice.core.layout import Layout
from read_twice.core.native_layers import NativeParts
from read_twice.kernels.ssd_scan.op import scan
from read_twice.modeling_gated_ssm.gates import ScalableGate
from read_twice.modeling_gated_ssm.native_step import NativeSSMMixer
from read_twice.state.layers import SSMState


class GateBias(ScalableGate):
    """The two offsets of the forget gate, exp(-exp(A_log) softplus(dt + dt_bias)).

    They have a module of their own so that PEFT can train and save them, and "bias" in its name keeps Trainer's weight
    decay off them.
    """

    def __init__(self, config: GatedSSMConfig) -> None:
        super().__init__()
        self.config, self.time_step_limit = config, config.time_step_limit
        heads, _ = config.head_shape
        self.A_log = nn.Parameter(torch.empty(heads, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(heads, dtype=torch.float32))

    def initialise(self) -> None:
        config, heads = self.config, torch.empty(self.A_log.shape, dtype=torch.float32, device=self.A_log.device)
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
        (self.heads, width), self.groups = config.head_shape, config.n_groups
        inner, group_size = config.expand * config.hidden_size, config.n_groups * config.state_size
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
        b, c = b.unflatten(-1, (self.groups, -1)), c.unflatten(-1, (self.groups, -1))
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
