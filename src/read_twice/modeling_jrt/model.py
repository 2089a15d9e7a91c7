"""JRT (arXiv 2407.05483) and Based: the block, the backbone and the language model."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from read_twice.configuration.jrt import JRTConfig
from read_twice.core.backbone import RecurrentBackbone, newest_columns
from read_twice.core.block import Mixed, RecurrentBlock
from read_twice.core.causal_lm import RecurrentCausalLM
from read_twice.core.classifiers import RecurrentSequenceClassifier, RecurrentTokenClassifier
from read_twice.core.labels import IGNORE
from read_twice.core.layers import RMSNorm
from read_twice.core.layout import Layout
from read_twice.core.native_layers import NativeParts
from read_twice.generation.limits import CANNOT_SELECT
from read_twice.hub.adapters import register_lora_targets
from read_twice.kernels.dispatch import warn_once
from read_twice.kernels.prefix_attention.op import PREFIX_ATTENTION
from read_twice.kernels.window_attention.op import WINDOW_ATTENTION
from read_twice.modeling_jrt.cache import JRTCache
from read_twice.modeling_jrt.hybrid import HybridAttention
from read_twice.modeling_jrt.mixers import GatedConv, PrefixLinearAttention, SlidingAttention, SwiGLU
from read_twice.modeling_jrt.native_block import NativeBlock
from read_twice.modeling_jrt.padding import PaddingSettings, UnpaddedTraining
from read_twice.modeling_jrt.prefix import (
    capped,
    check,
    named_prefix,
    require_fixed_prefix,
    require_no_leak,
    set_prefix,
    unsupervised_start,
)
from read_twice.modeling_jrt.skimmer import Skimmer
from read_twice.selection.select import Selector
from read_twice.state.cache import RecurrentCache
from read_twice.state.layers import LayerState

register_lora_targets(JRTConfig.model_type, r".*\.(mixer|mlp)\.(\w+_proj|branch\.(gates|\w+\.strength))")

MIXERS: dict[str, Any] = {
    "conv": GatedConv,
    "linear_attention": PrefixLinearAttention,
    "sliding_attention": SlidingAttention,
    "hybrid_attention": HybridAttention,
}


class JRTBlock(RecurrentBlock):
    def __init__(self, config: JRTConfig, index: int) -> None:
        super().__init__()
        layer = config.for_layer(index)
        self.residual_in_fp32, self.has_mlp = config.residual_in_fp32, bool(config.intermediate_size)
        self.width = config.hidden_size
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mixer = MIXERS[layer.type](config, layer)
        self.state_kind, self.state_shapes = self.mixer.state_kind, self.mixer.state_shapes
        if config.intermediate_size:
            self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
            self.mlp = SwiGLU(config, config.intermediate_size)

    def native_form(self, parts: NativeParts) -> NativeBlock:
        return NativeBlock(self, parts)

    def advance(self, hidden: Tensor, layout: Layout, state: LayerState | None) -> Mixed:
        mixed, after, rewind = self.mixer(self.input_layernorm(hidden), layout, state)
        hidden = (hidden.float() if self.residual_in_fp32 else hidden) + mixed
        if self.has_mlp:
            hidden = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return Mixed(hidden, after, rewind)


class JRTModel(RecurrentBackbone):
    """The backbone of `JRTForCausalLM`."""

    config_class = JRTConfig
    cache_class = JRTCache
    operators = (PREFIX_ATTENTION, WINDOW_ATTENTION)
    _no_split_modules = ["JRTBlock", "Skimmer"]

    def __init__(self, config: JRTConfig) -> None:
        """Makes a backbone with random weights; `from_pretrained` loads one.

        Args:
            config: its shape.
        """
        super().__init__(config)
        self.has_encoder = config.has_encoder
        self.unpadded_training = UnpaddedTraining()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(JRTBlock(config, index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        if config.slots is not None:
            self.skimmer = Skimmer(config)
        self.post_init()

    def selector(self) -> Selector | None:
        """How a converted model selects. For the package's own code, and may change."""
        return None if self.config.slots is None else self.skimmer.selector(self)

    def early_heads(self, input_ids: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """A converted model's queries and keys before rotation, each [batch, length, depth, heads or groups, width].

        For the package's own code, and may change.

        Args:
            input_ids: [batch, length], without padding before any real token.
            depth: how many of the first layers to run.
        """
        hidden = self.embed_tokens(input_ids)
        layout = self.lay_out(hidden, None, None, None)
        layout.noted_heads = noted = list[tuple[Tensor, Tensor]]()
        self._through_blocks(hidden, layout, None, depth)
        queries, keys = ([part.to(input_ids.device) for part in parts] for parts in zip(*noted, strict=True))
        return torch.stack(queries, dim=2), torch.stack(keys, dim=2)

    def _place_prefix(
        self,
        layout: Layout,
        cache: RecurrentCache | None,
        prefix_lengths: Tensor | None,
        prefix_mask: Tensor | None,
        official_mask: Tensor | None,
    ) -> None:
        slots = self.config.slots
        if slots is not None and not torch.compiler.is_compiling() and layout.length > slots:
            self._warn_if_longer(layout, slots)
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
            if self.training and torch.is_grad_enabled() and limit is not None:
                self._note_padding(lengths, limit, is_padded=official_mask is not None)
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

    def _note_padding(self, lengths: Tensor, limit: int, is_padded: bool) -> None:
        is_news = is_padded or (self.unpadded_training.weights is None and bool((lengths < limit).any()))
        if is_news:
            self.unpadded_training.note_pass(self, is_padded)

    @staticmethod
    def _warn_if_longer(layout: Layout, slots: int) -> None:
        if int(layout.document_spans[:, 2].max()) > slots:
            warn_once(CANNOT_SELECT.format(slots=slots))


class JRTForCausalLM(RecurrentCausalLM):
    """A recurrent language model that reads its prompt non-causally and merges it into a constant-size state.

    It also runs Based, and Transformers converted by `read-twice convert` or `read-twice distill`. One that has
    `config.slots` is its teacher while a prompt fits them. `generate` skims a longer prompt, and reads again only the
    system message, the question, and the passages that the question picks.
    """

    config_class = JRTConfig
    cache_class = JRTCache
    backbone_class = JRTModel
    _came_with_left_padding = False  # its files pad, even if the caller has since turned that off

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "generation_config" and PaddingSettings(self).strategy == "left_pad":
            self._came_with_left_padding = True

    def _settle_settings(self) -> None:
        training, pads = self.model.unpadded_training, PaddingSettings(self).strategy == "left_pad"
        if training.weights is None or (pads and not training.has_changed(self.model)):
            return
        training.weights = None
        if pads:
            self._leave_changes_to_the_adapter()
            self.generation_config.prefix_strategy = "none"

    @functools.wraps(RecurrentCausalLM.generate, assigned=("__doc__",))
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self._settle_settings()
        return super().generate(*args, **kwargs)

    @functools.wraps(RecurrentCausalLM.save_pretrained, assigned=("__doc__",))
    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        self._settle_settings()
        super().save_pretrained(*args, **kwargs)

    def _new_settings(self) -> PaddingSettings:
        return PaddingSettings(self)

    def _needs_settings_carried(self, base: list[float]) -> bool:
        return bool(base[0]) or self._came_with_left_padding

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
        unsupervised = unsupervised_start(layout, labels)
        lengths = named_prefix(layout, prefix_lengths, prefix_mask)
        if lengths is None:
            lengths, named = unsupervised, {"prefix_mask": layout.leading_flags(unsupervised)}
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
        ntp, mlm, weight = ntp_each.sum() / ntp_count, mlm_each.sum() / mlm_count, self.config.mlm_weight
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
