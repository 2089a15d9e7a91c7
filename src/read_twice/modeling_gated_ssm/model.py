"""Mamba-2 with gate control: the block, the backbone and the language model."""

import functools

import torch
from torch import Tensor, nn

from read_twice.configuration.gated_ssm import GatedSSMConfig
from read_twice.core.backbone import RecurrentBackbone
from read_twice.core.block import Mixed, RecurrentBlock
from read_twice.core.causal_lm import RecurrentCausalLM
from read_twice.core.classifiers import RecurrentSequenceClassifier, RecurrentTokenClassifier
from read_twice.core.layers import RMSNorm
from read_twice.core.layout import Layout
from read_twice.core.native_layers import NativeParts
from read_twice.hub.adapters import CarriesSettings, register_lora_targets
from read_twice.kernels.ssd_scan.op import SSD_SCAN
from read_twice.modeling_gated_ssm.cache import GatedSSMCache
from read_twice.modeling_gated_ssm.gates import (
    Indices,
    ScaleSettings,
    chosen_heads,
    differs_from_stored,
    gates_by_layer,
    recorded_scales,
    scaling_base_and_active_adapter,
    set_scales,
)
from read_twice.modeling_gated_ssm.mixer import SSMMixer
from read_twice.modeling_gated_ssm.native_step import NativeSSMStep
from read_twice.state.layers import SSMState
from read_twice.support.checks import require_positive

register_lora_targets(GatedSSMConfig.model_type, r".*\.mixer\.(in|out)_proj")


class GatedSSMBlock(RecurrentBlock):
    def __init__(self, config: GatedSSMConfig) -> None:
        super().__init__()
        self.width, self.residual_in_fp32 = config.hidden_size, config.residual_in_fp32
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mixer = SSMMixer(config)
        self.state_kind, self.state_shapes = self.mixer.state_kind, self.mixer.state_shapes

    def native_form(self, parts: NativeParts) -> NativeSSMStep:
        return NativeSSMStep(self, parts)

    def advance(self, hidden: Tensor, layout: Layout, state: SSMState | None) -> Mixed:
        mixed, after, rewind = self.mixer(self.norm(hidden), layout, state)
        return Mixed((hidden.float() if self.residual_in_fp32 else hidden) + mixed, after, rewind)


class GatedSSMModel(RecurrentBackbone):
    """The backbone of `GatedSSMForCausalLM`."""

    config_class = GatedSSMConfig
    cache_class = GatedSSMCache
    operators = (SSD_SCAN,)
    _no_split_modules = ["GatedSSMBlock"]
    _keep_in_fp32_modules_strict = ["gate_bias", "mixer.D"]

    def __init__(self, config: GatedSSMConfig) -> None:
        """Makes a backbone with random weights; `from_pretrained` loads one.

        Args:
            config: its shape.
        """
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(GatedSSMBlock(config) for _ in range(config.num_hidden_layers))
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


class GatedSSMWithHead(CarriesSettings):
    """Gate control, for the language model and the classifiers."""

    config_class = GatedSSMConfig
    cache_class = GatedSSMCache
    backbone_class = GatedSSMModel

    @functools.wraps(GatedSSMModel.scale_decay, assigned=("__doc__",))
    def scale_decay(self, scale: float, layers: Indices = None, heads: Indices = None) -> None:
        with scaling_base_and_active_adapter(self):
            self.model.scale_decay(scale, layers, heads)

    def _new_settings(self) -> ScaleSettings:
        return ScaleSettings(self.config, gates_by_layer(self.model))

    def _needs_settings_carried(self, base: list[float]) -> bool:
        return differs_from_stored(base, self.model.stored_scales)


class GatedSSMForCausalLM(GatedSSMWithHead, RecurrentCausalLM):
    """A Mamba-2 language model whose forget gates can be offset, scaled and inspected."""


class GatedSSMForSequenceClassification(GatedSSMWithHead, RecurrentSequenceClassifier):
    """A Mamba-2 that classifies or scores each row from its last token, as a reward model does."""


class GatedSSMForTokenClassification(GatedSSMWithHead, RecurrentTokenClassifier):
    """A Mamba-2 that classifies each token from what came up to it."""
