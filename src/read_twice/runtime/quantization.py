"""Quantised layers, our `quantization_config`, and the quantiser that transformers runs for it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from read_twice.configuration.base import RecurrentConfig
from read_twice.kernels.extension import gather_in_huge_pages
from read_twice.kernels.quantized.format import Packing, pack_weight, unpack_rows, unpack_weight
from read_twice.kernels.quantized.op import FloatCopy, quantized_linear
from read_twice.support.checks import require


class QuantizedLinear(nn.Linear):
    """It is an `nn.Linear` so that PEFT adapts it."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, packing: Packing) -> None:
        nn.Module.__init__(self)
        self.in_features = packing.inputs
        self.out_features = packing.outputs
        self.packing = packing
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
        self.embedding_dim = packing.inputs
        self.num_embeddings = packing.outputs
        self.packing = packing
        self.weight = weight
        self.register_buffer("like", torch.empty(0, dtype=dtype, device=weight.device), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        # The last tile's spare rows would otherwise pass for tokens, as would negative ids.
        in_range = torch.where((ids < 0) | (ids >= self.num_embeddings), 2**30, ids)
        return unpack_rows(self.weight, self.packing, in_range).to(self.like.dtype)

    def unpacked(self, dtype: torch.dtype) -> nn.Embedding:
        return nn.Embedding.from_pretrained(unpack_weight(self.weight, self.packing).to(dtype).contiguous())


QUANT_METHOD = "read_twice"
# Narrow projections, whose errors would count for much.
KEPT_AS_FLOATS = ("gates", "strength", "decay_proj", "in_proj_a", "in_proj_b", "score")
AT_EIGHT_BITS = ("embed_tokens", "lm_head")


class IntegerWeightsConfig(QuantizationConfigMixin):
    def __init__(self, bits: int = 8, quant_method: str = QUANT_METHOD, **unknown: Any) -> None:
        require(bits in (4, 8), f"`bits` in `quantization_config` must be 8 or 4, not {bits!r}.")
        require(not unknown, f"`quantization_config` has no field {', '.join(unknown)}; upgrade read-twice.")
        self.quant_method = quant_method
        self.bits = bits


class IntegerWeightsQuantizer(HfQuantizer):
    """It loads a quantised checkpoint, or quantises another once that is loaded."""

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        is_ours = any(base.__name__ == RecurrentConfig.__name__ for base in type(model.config).__mro__)
        require(is_ours, "This quantiser is for JRT and GatedSSM models. `read-twice convert` makes one of a Llama.")
        self.reads_files = bool(kwargs.get("checkpoint_files"))  # or else the tensors are the caller's
        if self.pre_quantized:
            _quantize_modules(model, self.quantization_config.bits, is_empty=True)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        if not self.pre_quantized:
            _quantize_modules(model, self.quantization_config.bits, is_empty=False)
        if self.reads_files or not self.pre_quantized:
            gather_quantized(model)
        return model

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        for name, module in list(model.named_modules()):
            if isinstance(module, QuantizedLinear | QuantizedEmbedding):
                model.set_submodule(name, module.unpacked(model.dtype))
        model.tie_weights()
        if not hasattr(model, "peft_config"):
            model.requires_grad_(True)
        is_another_type = isinstance(dtype, torch.dtype) and dtype != model.dtype  # a saved config's is only a name
        return nn.Module.to(model, dtype) if is_another_type else model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def gather_quantized(model: nn.Module) -> None:
    gather_in_huge_pages([each for each in model.parameters() if each.dtype == torch.uint8 and each.is_cpu])


def is_stored_as_integers(name: str) -> bool:
    """For the name of a projection or an embedding."""
    *parents, last = name.split(".")
    return last not in KEPT_AS_FLOATS and {"token_gate", "feature_map"}.isdisjoint(parents)


def modules_to_quantize(model: nn.Module, bits: int) -> Iterator[tuple[str, Any, Packing]]:
    """The name of each projection and embedding that is stored as integers, the module, and the sizes of its bytes."""
    for name, module in list(model.named_modules()):
        last = name.rpartition(".")[2]
        if type(module) in (nn.Linear, nn.Embedding) and is_stored_as_integers(name):
            outputs, inputs = module.weight.shape
            yield name, module, Packing(8 if last in AT_EIGHT_BITS else bits, inputs, outputs)


def checked_and_packed(name: str, weight: Tensor, bits: int) -> Tensor:
    require(not weight.is_meta, "Offloaded weights cannot be quantised; use `read-twice convert --quantize`.")
    is_finite = all(bool(bound.isfinite()) for bound in weight.aminmax())
    require(is_finite, f"{name} holds a NaN or an infinity, so it cannot be quantised.")
    return pack_weight(weight, bits)


def _quantize_modules(model: PreTrainedModel, bits: int, is_empty: bool) -> None:
    """`is_empty` makes room for bytes that are about to be loaded."""
    made: dict[nn.Parameter, nn.Parameter] = {}  # so that tied weights stay tied
    for name, module, packing in modules_to_quantize(model, bits):
        weight = module.weight
        if weight not in made:
            if is_empty:
                stored = torch.empty(packing.shape, dtype=torch.uint8, device=weight.device)
            else:
                stored = checked_and_packed(name, weight, packing.bits)
            made[weight] = nn.Parameter(stored, requires_grad=False)
        if isinstance(module, nn.Linear):
            model.set_submodule(name, QuantizedLinear(made[weight], module.bias, packing))
        else:
            model.set_submodule(name, QuantizedEmbedding(made[weight], packing, weight.dtype))


def register_quantization() -> None:
    """Before each load, since this package and a Hub repository's copy of it each need their own classes."""
    AUTO_QUANTIZATION_CONFIG_MAPPING[QUANT_METHOD] = IntegerWeightsConfig
    AUTO_QUANTIZER_MAPPING[QUANT_METHOD] = IntegerWeightsQuantizer
