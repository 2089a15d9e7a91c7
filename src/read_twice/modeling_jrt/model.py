"""JRT (arXiv 2407.05483) and Based: the mixers, the block, the backbone and the language model."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from read_twice.configuration.jrt import TAYLOR, JRTConfig, LayerSettings
from read_twice.kernels.dispatch import warn_once
from read_twice.kernels.prefix_attention.mapped import absorb_features, attend_features
from read_twice.kernels.prefix_attention.op import PREFIX_ATTENTION, absorb, attend
from read_twice.kernels.window_attention.full import FULL_ATTENTION
from read_twice.kernels.window_attention.op import WINDOW_ATTENTION
from read_twice.modeling_jrt.distilled import HybridAttention
from read_twice.modeling_jrt.native import NativeConv, NativeLinearAttention
from read_twice.modeling_jrt.prefix import (
    capped,
    check,
    named_prefix,
    require_fixed_prefix,
    require_no_leak,
    set_prefix,
)
from read_twice.runtime.attention import Attention
from read_twice.runtime.backbone import RecurrentBackbone, newest_columns
from read_twice.runtime.block import BlockNames, Mixed, MixerPlace, RecurrentBlock, Shapes
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.causal_lm import RecurrentCausalLM
from read_twice.runtime.classifiers import RecurrentSequenceClassifier, RecurrentTokenClassifier
from read_twice.runtime.labels import IGNORE, prompt_lengths
from read_twice.runtime.layer_states import ConvState, LinearState, linear_state_shapes
from read_twice.runtime.layers import Constant, MLPSettings, RMSNorm, ShortConv, SwiGLU, output_projection, project
from read_twice.runtime.layout import Layout
from read_twice.runtime.native_layers import NativeParts
from read_twice.runtime.parts import FeatureMap, RegisteredMixer, mapped_features, new_part
from read_twice.runtime.pretrained import register_lora_targets
from read_twice.support.checks import require

register_lora_targets(JRTConfig.model_type, r".*\.(mixer|mlp)\.(\w+_proj|branch\.(gates|\w+\.strength))")


class JRTCache(RecurrentCache):
    """Linear attention's merged sums, softmax attention's keys and values, and the convolutions' last inputs."""

    model_type = "jrt"


class GatedConv(nn.Module):
    """Based's short gated convolution: y = out_proj(silu(conv(u)) * g), where u and g are the halves of in_proj(x)."""

    state_kind = "conv"

    def __init__(self, config: JRTConfig, layer: LayerSettings) -> None:
        super().__init__()
        self.state_shapes: Shapes = [(layer.conv_kernel - 1, layer.conv_size)]
        self.in_proj = nn.Linear(config.hidden_size, 2 * layer.conv_size, bias=layer.conv_bias)
        self.conv = ShortConv(layer.conv_size, layer.conv_kernel, bias=False)
        branches = 2 * config.num_hidden_layers
        self.out_proj = output_projection(layer.conv_size, config.hidden_size, layer.conv_bias, branches)

    def forward(self, x: Tensor, layout: Layout, state: ConvState | None) -> Mixed:
        u, gate = project(self.in_proj, x).chunk(2, dim=-1)
        mixed, tail = self.conv(u, None if state is None else state.tail, layout)

        def state_after(part: Layout) -> ConvState:
            return ConvState(part.tail(tail, u))

        return Mixed(project(self.out_proj, mixed * gate), state_after(layout), state_after)

    def native_form(self, parts: NativeParts, width: int) -> NativeConv:
        return NativeConv(self, parts, width)


class PrefixLinearAttention(nn.Module):
    """The JRT paper's prefix linear attention. Without an encoder, it is Based's linear attention.

    The feature map f makes f(q) . f(k) = 1 + s + s^2 / 2, the Taylor series of exp(s), for s = q . k / sqrt(d).
    The encoder has keys ke and values ve of its own, and sums them over the whole prefix of M tokens:

        S_0 = sum_{j <= M} f(ke_j) ve_j^T        z_0 = sum_{j <= M} f(ke_j)

    The decoder adds its causal sums to those:

        S_i = S_0 + sum_{j <= i} f(k_j) v_j^T    z_i = z_0 + sum_{j <= i} f(k_j)

    and the output is their ratio, y_i = f(q_i)^T S_i / (f(q_i) . z_i). The state is (S, z), whatever the length. Based
    may also shrink it by a fixed factor for each head and token, `linear_log_decay`. A user's `feature_map` replaces f.
    """

    state_kind = "linear"

    def __init__(self, config: JRTConfig, layer: LayerSettings) -> None:
        super().__init__()
        self.heads = layer.linear_num_heads
        self.feature_dim = layer.feature_dim
        self.state_shapes = linear_state_shapes(self.heads, layer.feature_dim, layer.linear_head_dim)
        self.feature_map = None
        if config.feature_map != TAYLOR:
            self.feature_map = new_part(config.feature_map, FeatureMap.role, self.heads, layer.feature_dim)
            features = self.heads, self.feature_map.features
            self.state_shapes = [(*features, layer.linear_head_dim), features]
        self.log_decay = None if layer.linear_log_decay is None else Constant(layer.linear_log_decay)
        self.use_encoder = layer.use_encoder
        self.use_official_mask = layer.use_encoder and layer.use_official_mask
        key_size = self.heads * layer.feature_dim
        value_size = self.heads * layer.linear_head_dim
        self.q_proj = nn.Linear(config.hidden_size, key_size, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, key_size, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, value_size, bias=False)
        if self.use_encoder:
            self.encoder_k_proj = nn.Linear(config.hidden_size, key_size, bias=False)
            self.encoder_v_proj = nn.Linear(config.hidden_size, value_size, bias=False)
        if self.log_decay is not None:
            self.decay_proj = nn.Linear(config.hidden_size, self.heads, bias=False)
        self.o_proj = output_projection(value_size, config.hidden_size, False, 2 * config.num_hidden_layers)

    def _project(self, k_proj: nn.Module, v_proj: nn.Module, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        k = project(k_proj, x)
        if layout.key_mask is not None and self.use_official_mask:
            k = k * layout.key_mask[:, : x.shape[1], None].to(x.device)
        return self._by_head(k), project(v_proj, x).unflatten(-1, (self.heads, -1))

    def _by_head(self, x: Tensor) -> Tensor:
        """Queries or keys. The kernels compute Taylor features themselves."""
        x = x.unflatten(-1, (self.heads, -1))
        return x if self.feature_map is None else mapped_features(self.feature_map, x)

    def _absorb(self, *arguments: Any) -> LinearState:
        return LinearState(*(absorb if self.feature_map is None else absorb_features)(*arguments))

    def _starting_state(self, x: Tensor, layout: Layout) -> LinearState:
        state = LinearState(
            *(x.new_zeros(layout.sequences, *shape, dtype=torch.float32) for shape in self.state_shapes)
        )
        if self.use_encoder and layout.prefix is not None:
            encoded = self._project(self.encoder_k_proj, self.encoder_v_proj, x[:, : layout.prefix_width], layout)
            state = self._absorb(*encoded, state, layout.prefix.to(x.device))
        return state

    def forward(self, x: Tensor, layout: Layout, state: LinearState | None) -> Mixed:
        q = self._by_head(project(self.q_proj, x))
        k, v = self._project(self.k_proj, self.v_proj, x, layout)
        before = state or self._starting_state(x, layout)
        start = before.sums.float(), before.norms.float()  # FSDP narrows a block's inputs
        decay = None if self.log_decay is None else self.log_decay.on(x.device)
        operator: Any = attend if self.feature_map is None else attend_features
        output, end = operator(q, k, v, start, layout.spans_on(v), decay)
        if decay is not None:
            output = output * project(self.decay_proj, x)[..., None]

        def state_after(part: Layout) -> LinearState:
            return self._absorb(k, v, start, part.spans_on(v), decay)

        return Mixed(project(self.o_proj, output.flatten(2)), LinearState(*end), state_after)

    def native_form(self, parts: NativeParts, width: int) -> NativeLinearAttention:
        return NativeLinearAttention(self, parts, width)


def softmax_attention(config: JRTConfig, layer: LayerSettings) -> Attention:
    return Attention(config, config.attention_settings(layer))


MIXERS: dict[str, Any] = {
    "conv": GatedConv,
    "linear_attention": PrefixLinearAttention,
    "sliding_attention": softmax_attention,
    "full_attention": softmax_attention,
    "hybrid_attention": HybridAttention,
}


def jrt_block(config: JRTConfig, index: int) -> RecurrentBlock:
    """One layer: the mixer that `layer_types` names, and then a SwiGLU MLP."""
    layer = config.for_layer(index)
    mixer = MIXERS[layer.type](config, layer) if layer.type in MIXERS else RegisteredMixer(config, layer.type)
    mlp = None
    if config.intermediate_size:
        branches = 2 * config.num_hidden_layers
        sizes = config.hidden_size, config.intermediate_size
        mlp = SwiGLU(MLPSettings(*sizes, config.mlp_in_bias, config.mlp_out_bias, branches))
    new_norm = functools.partial(RMSNorm, config.hidden_size, config.rms_norm_eps)
    return RecurrentBlock(config, new_norm, [(MixerPlace("mixer"), mixer)], mlp, BlockNames())


class JRTModel(RecurrentBackbone):
    """The backbone of `JRTForCausalLM`."""

    config_class = JRTConfig
    cache_class = JRTCache
    operators = (PREFIX_ATTENTION, WINDOW_ATTENTION, FULL_ATTENTION)
    _keys_to_ignore_on_load_unexpected = [r"skimmer\."]  # statistics in checkpoints of formats 2 and 3; no weights

    def __init__(self, config: JRTConfig) -> None:
        """Makes a backbone with random weights; `from_pretrained` loads one.

        Args:
            config: its shape.
        """
        super().__init__(config)
        self.has_encoder = config.has_encoder
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(jrt_block(config, index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_init()

    def _place_prefix(
        self,
        layout: Layout,
        cache: RecurrentCache | None,
        prefix_lengths: Tensor | None,
        prefix_mask: Tensor | None,
        official_mask: Tensor | None,
    ) -> None:
        if not self.has_encoder:
            return
        limit = self.config.encoder_length
        lengths = named_prefix(layout, prefix_lengths, prefix_mask)
        if cache is not None and cache.snapshot is not None:
            if lengths is not None:
                require_fixed_prefix(lengths, cache.snapshot.prefix, limit, is_flags=prefix_mask is not None)
            return
        if lengths is not None:
            set_prefix(layout, lengths, limit)
        elif self.training:
            raise ValueError(
                "A JRT model in training mode got no prefix, so its encoder would not train. Batch with "
                "`read_twice.DataCollatorForJRT` or `read_twice.DataCollatorForSFT`, or pass `labels` or "
                "`prefix_lengths`. `label_smoothing_factor` and `compute_loss_func` keep the labels from the model, so "
                "they need one of those collators. For inference, call `model.eval()`."
            )
        elif not torch.compiler.is_compiling():
            warn_once(
                "No prefix was named, so this JRT model reads causally; pass `prefix_lengths` to use its encoder."
            )
        if (official := newest_columns("official_mask", official_mask, layout.columns, None)) is not None:
            layout.key_mask = layout.compact(official != 0)
            if lengths is not None and limit is not None:
                layout.key_mask = layout.key_mask | layout.spread(lengths > limit)


class JRTForCausalLM(RecurrentCausalLM):
    """A recurrent language model that reads its prompt non-causally and merges it into a constant-size state.

    It also runs Based, and Transformers that `read-twice convert` or `read-twice distill` has rewritten.
    """

    config_class = JRTConfig
    cache_class = JRTCache
    backbone_class = JRTModel

    def _train_without_padding(self, layout: Layout, prefix_lengths: Tensor | None, prefix_mask: Tensor | None) -> None:
        """Weights that learn from short, unpadded prompts must no longer be given padded ones."""
        lengths = named_prefix(layout, prefix_lengths, prefix_mask)
        if lengths is None or self.config.encoder_length is None:
            return
        if not torch.compiler.is_compiling() and bool((lengths >= self.config.encoder_length).all()):
            return
        own = list(self.parameters())  # none, in a replica of DataParallel's
        trains_an_adapter = hasattr(self, "peft_config") or (own and not any(weight.requires_grad for weight in own))
        require(
            not trains_an_adapter,
            "This model left-pads short prompts when it generates, but the adapter would learn from unpadded ones, and "
            "cannot record that. Give the collator `left_pad_for=model.config`. Or set `model.generation_config."
            "prefix_strategy = 'none'`, now and wherever the adapter is used, or merge it before you save.",
        )
        self.generation_config.prefix_strategy = "none"

    def _prefix_for_loss(
        self,
        layout: Layout,
        cache: RecurrentCache | None,
        input_ids: Tensor | None,
        labels: Tensor,
        mlm_targets: Tensor | None,
        prefix_lengths: Tensor | None,
        prefix_mask: Tensor | None,
    ) -> dict[str, Tensor | None]:
        named = {"prefix_lengths": prefix_lengths, "prefix_mask": prefix_mask}
        if not self.model.has_encoder or (cache is not None and cache.is_initialized):
            super()._prefix_for_loss(layout, cache, input_ids, labels, mlm_targets, None, None)
            return named
        unsupervised = prompt_lengths(layout, labels)
        lengths = named_prefix(layout, prefix_lengths, prefix_mask)
        if lengths is None:
            lengths = unsupervised
            named = {"prefix_mask": layout.leading_flags(unsupervised)}
            if not torch.compiler.is_compiling() and int(lengths.max()) <= 1:
                warn_once(
                    "Every token has a label, so the prefix is empty and the JRT encoder is neither used nor trained. "
                    "Set the prompt's labels to -100, or batch with `read_twice.DataCollatorForJRT`."
                )
        lengths = capped(lengths, self.config.encoder_length)
        require_no_leak(layout, lengths, unsupervised)
        if mlm_targets is not None:
            if self.config.mask_token_id is None or input_ids is None or mlm_targets.shape != input_ids.shape:
                raise ValueError("`mlm_targets` need `mask_token_id` in the config, and `input_ids` of the same shape.")
            hidden_from_encoder = layout.leading_flags(lengths) & (input_ids == self.config.mask_token_id)
            check(
                (mlm_targets == IGNORE) | hidden_from_encoder,
                "`mlm_targets` must be -100 except at prefix positions whose input is `mask_token_id`.",
            )
        return named

    def _losses(
        self, logits: Tensor, targets: Tensor, mlm_targets: Tensor | None, options: dict[str, Any]
    ) -> dict[str, Tensor]:
        """The paper's (NTP + w MLM) / (1 + w), each part a mean over its own targets."""
        if mlm_targets is None:
            return super()._losses(logits, targets, None, options)
        log_probs = logits.float().log_softmax(-1).flatten(0, 1)
        kinds = [kind.flatten().to(logits.device) for kind in (targets, mlm_targets)]
        ntp_each, mlm_each = (F.nll_loss(log_probs, kind, ignore_index=IGNORE, reduction="none") for kind in kinds)
        ntp_count, mlm_count = ((kind != IGNORE).sum().clamp(min=1) for kind in kinds)
        ntp = ntp_each.sum() / ntp_count
        mlm = mlm_each.sum() / mlm_count
        weight = self.config.mlm_weight
        loss = (ntp + weight * mlm) / (1 + weight)
        if (total := options.get("num_items_in_batch")) is not None:
            # Trainer counts an update's next-token targets but not its masked ones. The collator's weights, supervised
            # tokens for each masked one, stand in, so the loss is a sum over tokens however the update is split.
            weights = options.get("mlm_weights")
            weighted = mlm * ntp_count if weights is None else (mlm_each * weights.flatten().to(logits.device)).sum()
            loss = (ntp_each.sum() + weight * weighted) / (1 + weight) / torch.as_tensor(total).to(logits.device)
        return {"loss": loss, "ntp_loss": ntp.detach(), "mlm_loss": mlm.detach()}


class JRTForSequenceClassification(RecurrentSequenceClassifier):
    """Classifies or scores each row from its last token, as a reward model does. The whole row is the prefix."""

    config_class = JRTConfig
    cache_class = JRTCache
    backbone_class = JRTModel


class JRTForTokenClassification(RecurrentTokenClassifier):
    """Classifies each token. Its whole document is the prefix, so with an encoder it sees later tokens too."""

    config_class = JRTConfig
    cache_class = JRTCache
    backbone_class = JRTModel
