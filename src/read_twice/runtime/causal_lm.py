"""The language-model head and its loss, for both models."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from read_twice.configuration.base import RecurrentConfig
from read_twice.kernels.layer_ops.native import UnreadableError
from read_twice.kernels.mirror import survey
from read_twice.runtime.backbone import RecurrentBackbone, the_input
from read_twice.runtime.cache import RecurrentCache, either_cache
from read_twice.runtime.generate import RecurrentGenerationMixin
from read_twice.runtime.labels import checked_labels, next_token_targets, require_real_tokens
from read_twice.runtime.layers import multiplied, project
from read_twice.runtime.layout import Layout
from read_twice.runtime.native_layers import NativeLayers, is_mirrored
from read_twice.runtime.native_steps import STEPS_AT_ONCE, NativeSteps
from read_twice.runtime.plan import ReadingPlan
from read_twice.runtime.pretrained import RecurrentPreTrainedModel
from read_twice.runtime.trl import is_trls_forward, naming_prompts

# What a native step takes the place of, beside the layers.
HEAD_METHODS = ("forward",)
BACKBONE_METHODS = ("forward", "_run_layers")


@dataclass
class RecurrentLMOutput(CausalLMOutputWithPast):
    """With `mlm_targets`, `ntp_loss` and `mlm_loss` are the means of the loss's two parts over this batch."""

    ntp_loss: Tensor | None = None
    mlm_loss: Tensor | None = None


class RecurrentCausalLM(RecurrentPreTrainedModel, RecurrentGenerationMixin):
    backbone_class: ClassVar[type[RecurrentBackbone]]
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: RecurrentConfig) -> None:
        """Makes a model with random weights; `from_pretrained` loads one.

        Args:
            config: its shape.
        """
        super().__init__(config)
        self.model = self.backbone_class(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Under label smoothing, Trainer shifts the labels only of the classes that this table names."""
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "backbone_class"):
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[f"read_twice.{cls.__name__}"] = cls.__name__

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, naming_prompts(value) if name == "forward" and is_trls_forward(value) else value)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Writes the weights, the configs, and the code that runs them where this package is absent.

        Args:
            *args: transformers' arguments, first of all the folder.
            **kwargs: transformers' options, such as `push_to_hub`.
        """
        # transformers drops options that it does not know, such as ours, from a file that has this flag.
        self.generation_config._from_model_config = False
        super().save_pretrained(*args, **kwargs)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: RecurrentCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        past_key_values: RecurrentCache | None = None,
        prefix_lengths: Tensor | None = None,
        prefix_mask: Tensor | None = None,
        official_mask: Tensor | None = None,
        mlm_targets: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        reading_plan: ReadingPlan | None = None,
        **kwargs: Any,
    ) -> RecurrentLMOutput | tuple[Any, ...]:
        """Next-token logits, and with `labels` their loss.

        A JRT's encoder reads a prefix of each document non-causally, so no loss may be taken inside it. With `labels`
        and no named prefix, it ends before the first supervised token. With neither, the model reads causally.

        Args:
            input_ids: [batch, length].
            attention_mask: [batch, length], zero at padding, which may be anywhere. It may cover the cache too.
            position_ids: [batch, length]. A restart begins another packed document; they have no other effect.
            cache: the state to continue and advance.
            inputs_embeds: [batch, length, hidden], in place of `input_ids`.
            labels: [batch, length], unshifted, and -100 where no loss is taken.
            use_cache: whether to return a new state if none is given. By default, outside training.
            logits_to_keep: how many last columns get logits (0 for all), or a tensor of the columns.
            past_key_values: another name for `cache`.
            prefix_lengths: [batch], how many real tokens of each row the encoder reads, up to `encoder_length`.
            prefix_mask: [batch, length], the same as one flag a token, which also serves packed rows.
            official_mask: [batch, length], the official JRT's mask. It zeroes linear attention's keys and nothing else.
            mlm_targets: [batch, length], the tokens that `mask_token_id` hides in the prefix, and -100 elsewhere.
            output_hidden_states: whether to return each layer's input too.
            return_dict: false gives a tuple.
            reading_plan: set by `generate`, when the input is a whole prompt.
            **kwargs: what trainers add, such as `num_items_in_batch`, `shift_labels` and `seq_idx`.

        Returns:
            `logits`, `cache`, and with `labels` the `loss`.
        """
        tokens = the_input(input_ids, inputs_embeds)
        cache = either_cache(cache, past_key_values)
        if return_dict is None:
            return_dict = self.config.return_dict
        if reading_plan is not None:  # assisted decoding appends drafts to the prompt, and wants logits for each
            reading_plan = replace(reading_plan, drafts=max(0, int(logits_to_keep) - 1))

        prefix: dict[str, Any] = {"prefix_lengths": prefix_lengths, "prefix_mask": prefix_mask}
        layout = targets = None
        if labels is not None or mlm_targets is not None:
            layout = self.model.lay_out(tokens, attention_mask, position_ids, cache, kwargs)
            labels = checked_labels(layout, labels, kwargs.get("shift_labels"), position_ids)
            require_real_tokens(labels, self.config.unpadded_vocab_size)
            prefix = self._prefix_for_loss(layout, cache, input_ids, labels, mlm_targets, **prefix)
            targets = next_token_targets(layout, labels, kwargs.get("shift_labels"))
        if self.training and torch.is_grad_enabled() and official_mask is None and self._pads_prompts:
            layout = layout or self.model.lay_out(tokens, attention_mask, position_ids, cache, kwargs)
            self._train_without_padding(layout, prefix.get("prefix_lengths"), prefix.get("prefix_mask"))
        output = self.model(
            input_ids,
            attention_mask,
            position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            cache=cache,
            official_mask=official_mask,
            output_hidden_states=output_hidden_states,
            return_dict=True,
            reading_plan=reading_plan,
            layout=layout,
            **prefix,
            **kwargs,
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = multiplied(project(self.lm_head, output.last_hidden_state[:, kept]), self.config.logit_scale)
        losses = {}
        if targets is not None:
            masked = None if mlm_targets is None else mlm_targets[:, kept]
            real_logits = logits[..., : self.config.unpadded_vocab_size].contiguous()  # as in `generate` and TRL
            losses = self._losses(real_logits, targets[:, kept].contiguous(), masked, kwargs)
        result = RecurrentLMOutput(logits=logits, hidden_states=output.hidden_states, cache=output.cache, **losses)
        return result if return_dict else result.to_tuple()

    def _calls_only_its_layers(self) -> bool:
        """Whether `forward` is ours alone: not overridden, hooked, compiled or sharded."""
        replaced = (self, RecurrentCausalLM, HEAD_METHODS), (self.model, RecurrentBackbone, BACKBONE_METHODS)
        return all(
            is_mirrored(module, kind, survey(kind, methods), methods) and module._compiled_call_impl is None
            for module, kind, methods in replaced
        )

    def _native_steps(self, cache: RecurrentCache, length: int) -> NativeSteps | None:
        """Steps that continue `cache` by at least `length` tokens, or None where `forward` must."""
        if (before := cache.snapshot) is None or cache.is_croppable or not self._calls_only_its_layers():
            return None
        runner = self.model._layer_runner(before.last_hidden, Layout(cache.batch_size, 1, before.positions), cache)
        if not isinstance(runner, NativeLayers):
            return None
        try:
            return NativeSteps(self, runner, before, max(length, STEPS_AT_ONCE))
        except UnreadableError:
            return None

    @property
    def _pads_prompts(self) -> bool:
        return getattr(self.generation_config, "prefix_strategy", None) == "left_pad"

    def _train_without_padding(self, layout: Layout, prefix_lengths: Tensor | None, prefix_mask: Tensor | None) -> None:
        """Called before a training pass that has no pads, if `generate` would add them. Only a JRT does."""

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
        """The backbone's prefix arguments, once it is sure that no scored token is in the prefix."""
        if mlm_targets is not None:
            raise ValueError("`mlm_targets` need a JRT model with an encoder; use a collator that masks nothing.")
        return {}

    def _losses(
        self, logits: Tensor, targets: Tensor, mlm_targets: Tensor | None, options: dict[str, Any]
    ) -> dict[str, Tensor]:
        count = options.get("num_items_in_batch")
        loss = self.loss_function(logits, targets, logits.shape[-1], num_items_in_batch=count, shift_labels=targets)
        return {"loss": loss}
