"""Makes a quantised copy of a model."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from read_twice.configuration.base import RecurrentConfig
from read_twice.conversion.calibration import calibrated_weights
from read_twice.core.quantization import IntegerWeightsConfig
from read_twice.support.checks import require

BITS = {"int8": 8, "int4": 4}


def quantize(model: PreTrainedModel, kind: str, samples: Sequence[Tensor] = ()) -> PreTrainedModel:
    """`kind` is a name in BITS. int4 is calibrated on any `samples` of ids. The copy shares no memory with `model`."""
    require(kind in BITS, f"--quantize must be one of {', '.join(BITS)}, not {kind!r}.")
    require(
        isinstance(model.config, RecurrentConfig),
        f"--quantize is for JRT and GatedSSM models, not {model.config.model_type}. Drop it or, for a Llama, "
        "Mistral or Qwen, give --slots too.",
    )
    require(
        getattr(model.config, "quantization_config", None) is None,
        "This model is quantised already, and a second rounding would add to the first; start from its original.",
    )
    quantized = type(model).from_pretrained(
        None,
        config=copy.deepcopy(model.config),
        state_dict=model.state_dict(),
        dtype=model.dtype,
        generation_config=copy.deepcopy(model.generation_config),
        quantization_config=IntegerWeightsConfig(BITS[kind]),
    )
    quantized.name_or_path = quantized.config.name_or_path = model.name_or_path
    for tensor in (*quantized.parameters(), *quantized.buffers()):
        if tensor.dtype != torch.uint8:
            tensor.data = tensor.data.clone()
    for name, stored in calibrated_weights(model, samples) if samples else ():
        quantized.get_submodule(name).weight.data.copy_(stored)
    return quantized
