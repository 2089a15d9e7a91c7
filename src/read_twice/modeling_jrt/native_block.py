"""Calls csrc/jrt_layer.h: a decode step through a whole block, or a prompt through one that only has a window."""

from typing import Any

from read_twice.core.layout import Layout
from read_twice.core.native_layers import NativeLayer, NativeParts, StateCall
from read_twice.kernels.layer_ops.native import UnreadableError
from read_twice.modeling_jrt.hybrid import HybridAttention
from read_twice.modeling_jrt.mixers import GatedConv, PrefixLinearAttention, SlidingAttention, SwiGLU
from read_twice.modeling_jrt.native_mixers import NativeConv, NativeLinearAttention, NativeWindow

NATIVE_MIXERS: dict[type, Any] = {
    GatedConv: NativeConv,
    PrefixLinearAttention: NativeLinearAttention,
    SlidingAttention: NativeWindow,
    HybridAttention: NativeWindow,
}


class NativeBlock(NativeLayer):
    takes_padding = True

    def __init__(self, block: Any, parts: NativeParts) -> None:
        super().__init__(block, parts)
        kind, width = type(block._modules["mixer"]), block.width
        if kind not in NATIVE_MIXERS:
            raise UnreadableError("The mixer is of another class.")
        self.mixer = NATIVE_MIXERS[kind](parts.child(block, "mixer", kind), parts, width)
        norm, eps = parts.norm(block, "input_layernorm", width), block.input_layernorm.eps
        self.fixed = dict(norm=norm, mlp_norm=None, gate=None, up=None, down=None, width=width, eps=eps)
        if block.has_mlp:
            mlp = parts.child(block, "mlp", SwiGLU)
            self.fixed |= dict(
                mlp_norm=parts.norm(block, "post_attention_layernorm", width),
                gate=parts.dense(mlp, "gate_proj", width, mlp.inner),
                up=parts.dense(mlp, "up_proj", width, mlp.inner),
                down=parts.dense(mlp, "down_proj", mlp.inner, width),
            )
        self.kernel, self.takes_prompts, self.rates = self.mixer.kernel, self.mixer.takes_prompts, self.mixer.rates

    def begin(self, layout: Layout, state: Any, in_place: bool) -> StateCall:
        call = self.mixer.begin(layout, state, in_place)
        return StateCall({"block": self.fixed, "mixer": self.mixer.fixed | call.arguments}, call.state_after)
