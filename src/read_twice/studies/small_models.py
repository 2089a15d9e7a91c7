"""The small models that studies train from scratch."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from read_twice.configuration.gated_ssm import GatedSSMConfig
from read_twice.configuration.jrt import JRTConfig

CONFIGS = {"gated-ssm": GatedSSMConfig, "jrt": JRTConfig, "transformer": LlamaConfig}


def new_model(architecture: str, seed: int, **fields: Any) -> Any:
    """Its weights depend on the seed and the fields alone."""
    common = {"tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(CONFIGS[architecture](**common | fields))
