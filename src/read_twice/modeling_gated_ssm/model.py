"""Mamba-2 with gate control: the block, the backbone and the language model."""

import functools
from typing import Any

import torch
from torch import nn

from read_twice.configuration.gated_ssm import GatedSSMConfig
from read_twice.core.adapters import register_lora_targets
from read_twice.core.backbone import RecurrentBackbone
from read_twice.core.block import RecurrentBlock
from read_twice.core.causal_lm import RecurrentCausalLM
from read_twice.core.classifiers import RecurrentSequenceClassifier, RecurrentTokenClassifier
from read_twice.core.layers import RMSNorm
from read_twice.core.pretrained import RecurrentPreTrainedModel
from read_twice.kernels.dispatch import warn_once
from read_twice.kernels.ssd_scan.op import SSD_SCAN
from read_twice.modeling_gated_ssm.cache import GatedSSMCache
from read_twice.modeling_gated_ssm.gates import (
    Indices,
    adapter_gates,
    chosen_heads,
    differs_from_stored,
    give_gates,
    recorded_scales,
    set_scales,
)
from read_twice.modeling_gated_ssm.mixer import SSMMixer
from read_twice.support.checks import require_positive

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
