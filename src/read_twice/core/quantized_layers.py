"""A projection and an embedding whose `weight` is the bytes of a quantised matrix."""

from typing import Any

import torch
from torch import Tensor, nn

from read_twice.kernels.quantized.format import Packing, unpack_rows, unpack_weight
from read_twice.kernels.quantized.op import FloatCopy, quantized_linear


class QuantizedLinear(nn.Linear):
    """It is an `nn.Linear` so that PEFT adapts it."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, packing: Packing) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.packing = packing.inputs, packing.outputs, packing
        self.weight = weight
        self.register_parameter("bias", bias)
        self.float_copy = FloatCopy()

    def forward(self, x: Tensor) -> Tensor:
        is_offloaded = getattr(getattr(self, "_hf_hook", None), "offload", False)  # a copy would undo the saving
        copy = None if is_offloaded else self.float_copy
        return quantized_linear(x, self.weight, self.bias, self.packing, copy)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.float_copy = FloatCopy()  # or a move would leave the old one on its device
        return super()._apply(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.packing.bits}"

    def unpacked(self, dtype: torch.dtype) -> nn.Linear:
        plain = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        plain.weight = nn.Parameter(unpack_weight(self.weight, self.packing).to(dtype).contiguous(), False)
        plain.bias = self.bias
        return plain


class QuantizedEmbedding(nn.Module):
    """Its bytes are laid out as a projection's, so that a tied head shares them."""

    like: Tensor  # empty; it follows the model's dtype

    def __init__(self, weight: nn.Parameter, packing: Packing, dtype: torch.dtype) -> None:
        super().__init__()
        self.embedding_dim, self.num_embeddings, self.packing = packing.inputs, packing.outputs, packing
        self.weight = weight
        self.register_buffer("like", torch.empty(0, dtype=dtype, device=weight.device), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        # The last tile's spare rows would otherwise pass for tokens, as would negative ids.
        in_range = torch.where((ids < 0) | (ids >= self.num_embeddings), 2**30, ids)
        return unpack_rows(self.weight, self.packing, in_range).to(self.like.dtype)

    def unpacked(self, dtype: torch.dtype) -> nn.Embedding:
        return nn.Embedding.from_pretrained(unpack_weight(self.weight, self.packing).to(dtype).contiguous())
