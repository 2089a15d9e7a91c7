"""Calls csrc/jrt_layer.h: a decode step through a whole block, or a prompt through one that only has a window."""

from typing import Any

import torch
from torch import Tensor

from read_twice.core.block import Mixed
from read_twice.core.layout import Layout
from read_twice.core.native_layers import NativeParts
from read_twice.kernels.extension import load, packed
from read_twice.kernels.layer_ops.native import MAX_NATIVE_ROWS, UnreadableError
from read_twice.kernels.layer_ops.op import torch_is_quick
from read_twice.kernels.native_arguments import Block
from read_twice.modeling_jrt.hybrid import HybridAttention
from read_twice.modeling_jrt.mixers import GatedConv, PrefixLinearAttention, SlidingAttention, SwiGLU
from read_twice.modeling_jrt.native_mixers import NativeConv, NativeLinearAttention, NativeWindow
from read_twice.state.layers import LayerState

NATIVE_MIXERS: dict[type, Any] = {
    GatedConv: NativeConv,
    PrefixLinearAttention: NativeLinearAttention,
    SlidingAttention: NativeWindow,
    HybridAttention: NativeWindow,
}


class NativeBlock:
    def __init__(self, block: Any, parts: NativeParts) -> None:
        kind, width = type(block._modules["mixer"]), block.width
        if kind not in NATIVE_MIXERS:
            raise UnreadableError("The mixer is of another class.")
        self.mixer = NATIVE_MIXERS[kind](parts.child(block, "mixer", kind), parts, width)
        norm, eps = parts.norm(block, "input_layernorm", width), block.input_layernorm.eps
        self.fixed = Block(norm=norm, mlp_norm=None, gate=None, up=None, down=None, width=width, eps=eps)
        if block.has_mlp:
            mlp = parts.child(block, "mlp", SwiGLU)
            self.fixed = self.fixed._replace(
                mlp_norm=parts.norm(block, "post_attention_layernorm", width),
                gate=parts.dense(mlp, "gate_proj", width, mlp.inner),
                up=parts.dense(mlp, "up_proj", width, mlp.inner),
                down=parts.dense(mlp, "down_proj", mlp.inner, width),
            )
        self.parts, self.width, self.residual_in_fp32 = parts, width, block.residual_in_fp32
        self.kernel = getattr(load(), self.mixer.kernel)

    def __call__(self, hidden: Tensor, layout: Layout, state: LayerState | None) -> Mixed | None:
        batch, length = layout.batch, layout.length
        is_step = length == 1 and state is not None and layout.lengths is None
        if not (is_step or self.mixer.takes_prompts) or hidden.shape != (batch, length, self.width):
            return None
        if batch * length > MAX_NATIVE_ROWS and any(map(torch_is_quick, self.parts.float_types)):
            return None
        rows = packed(hidden)
        output, call = torch.empty_like(rows), self.mixer.begin(rows, layout, state)
        sizes, queue = (batch, length, torch.get_num_threads()), self.parts.queue
        arguments = self.fixed, self.mixer.fixed, call.arguments, rows.data_ptr(), output.data_ptr(), *sizes
        queue.add(self.kernel, arguments, (rows, output, call))
        if not is_step:  # its results may be copied
            queue.flush()
        output = queue.as_residual(output, torch.float32 if self.residual_in_fp32 else hidden.dtype)
        return Mixed(output, call.state_after(), None)
