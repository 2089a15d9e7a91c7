"""Mamba-2 with gate control: the block, the backbone and the language model."""

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from read_twice.configuration.gated_ssm import GatedSSMConfig
from read_twice.core.backbone import RecurrentBackbone
from read_twice.core.causal_lm import RecurrentCausalLM
from read_twice.core.layers import RMSNorm
from read_twice.core.layout import Layout
from read_twice.modeling_gated_ssm.cache import GatedSSMCache
from read_twice.modeling_gated_ssm.gates import Selection, scale_decay
from read_twice.modeling_gated_ssm.mixer import SSMMixer


class GatedSSMBlock(GradientCheckpointingLayer):
    def __init__(self, config: GatedSSMConfig) -> None:
        super().__init__()
        self.residual_in_fp32 = config.residual_in_fp32
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mixer = SSMMixer(config)

    def forward(self, hidden: Tensor, layout: Layout, *state: Tensor) -> tuple[Tensor, ...]:
        mixed, state = self.mixer(self.norm(hidden), layout, state)
        return (hidden.float() if self.residual_in_fp32 else hidden) + mixed, *state


class GatedSSMModel(RecurrentBackbone):
    """The backbone of `GatedSSMForCausalLM`."""

    config_class = GatedSSMConfig
    cache_class = GatedSSMCache
    _no_split_modules = ["GatedSSMBlock"]
    _keep_in_fp32_modules_strict = ["gate_bias", "mixer.D"]

    def __init__(self, config: GatedSSMConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(GatedSSMBlock(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.post_init()

    def scale_decay(self, scale: float, layers: Selection = None, heads: Selection = None) -> None:
        """Multiplies the decay rate of the chosen layers and heads (by default all) by `scale`: A_log += log(scale).

        Below 1 the model forgets more slowly. Calls compound, and `config.decay_scales` records the product.
        """
        scale_decay(self.config, self.layers, scale, layers, heads)


class GatedSSMForCausalLM(RecurrentCausalLM):
    """A Mamba-2 language model whose forget gates can be offset, scaled and inspected."""

    config_class = GatedSSMConfig
    cache_class = GatedSSMCache
    backbone_class = GatedSSMModel

    def scale_decay(self, scale: float, layers: Selection = None, heads: Selection = None) -> None:
        """See `GatedSSMModel.scale_decay`."""
        self.model.scale_decay(scale, layers, heads)
