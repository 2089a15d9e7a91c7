"""Classification heads, for both models. They predict no next token, so a JRT reads the whole input as its prefix."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput, TokenClassifierOutput

from read_twice.configuration.base import RecurrentConfig
from read_twice.runtime.backbone import RecurrentBackbone, real_tokens, the_input
from read_twice.runtime.pretrained import RecurrentPreTrainedModel
from read_twice.support.checks import require

DROPOUT = 0.1  # before a token's head, as in transformers
NOT_FOR_CLASSIFIERS = ("cache", "past_key_values", "prefix_lengths", "prefix_mask")


class RecurrentClassifier(RecurrentPreTrainedModel):
    """Subclasses provide `score`, and pool."""

    backbone_class: ClassVar[type[RecurrentBackbone]]
    score: nn.Linear
    accepts_loss_kwargs = False  # the loss is a mean over its batch, so Trainer must average over accumulated ones

    def _read(
        self, input_ids: Tensor | None, inputs_embeds: Tensor | None, real: Tensor, options: dict[str, Any]
    ) -> Any:
        for name in NOT_FOR_CLASSIFIERS:
            require(options.pop(name, None) is None, f"A classifier reads its whole input afresh; drop `{name}`.")
        options |= {"use_cache": False, "return_dict": True}
        return self.model(input_ids, real, inputs_embeds=inputs_embeds, prefix_mask=real, **options)

    def _real_tokens(self, tokens: Tensor, attention_mask: Tensor | None) -> Tensor:
        """[batch, length]. Without a mask, pad tokens at a row's end are padding, which an encoder must not see."""
        real = real_tokens(attention_mask, tokens, None)
        pad = self.config.pad_token_id
        if real is not None:
            return real
        if attention_mask is not None or pad is None or tokens.dim() != 2:
            return tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        return torch.arange(tokens.shape[1], device=tokens.device) <= _last_flagged(tokens != pad)[:, None]

    def _as_asked(self, output: Any, return_dict: bool | None) -> Any:
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _last_flagged(flags: Tensor) -> Tensor:
    """[batch], the last flagged column of each row, or 0."""
    return (torch.arange(flags.shape[1], device=flags.device) * flags).amax(1)


class RecurrentSequenceClassifier(RecurrentClassifier):
    def __init__(self, config: RecurrentConfig) -> None:
        """Makes a model with random weights. `from_pretrained` also puts a new head on a language model.

        Args:
            config: its shape, with `num_labels`.
        """
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = self.backbone_class(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput | tuple[Any, ...]:
        """The scores of each row's last token that is neither masked nor `pad_token_id`.

        Args:
            input_ids: [batch, length].
            attention_mask: [batch, length], zero at padding, which may be anywhere.
            position_ids: [batch, length]. Packed rows are refused.
            inputs_embeds: [batch, length, hidden], in place of `input_ids`.
            labels: [batch], or [batch, labels]. The loss follows `config.problem_type`, as in transformers.
            return_dict: false gives a tuple.
            **kwargs: the backbone's options, such as `output_hidden_states`.

        Returns:
            `logits`, [batch, labels], and with `labels` the `loss`.
        """
        tokens = the_input(input_ids, inputs_embeds)
        real = self._real_tokens(tokens, attention_mask)
        pad = self.config.pad_token_id
        require(
            not self.model.lay_out(tokens, real, position_ids, None, kwargs).packed,
            "A row gets one label, but these rows pack several documents. Pad them instead.",
        )
        output = self._read(input_ids, inputs_embeds, real, kwargs)
        hidden = output.last_hidden_state
        last = _last_flagged(real if input_ids is None or pad is None else real & (input_ids != pad))
        logits = self.score(hidden[torch.arange(len(hidden), device=hidden.device), last.to(hidden.device)])
        loss = None
        if labels is not None:
            loss = self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return self._as_asked(SequenceClassifierOutput(loss, logits, output.hidden_states), return_dict)


class RecurrentTokenClassifier(RecurrentClassifier):
    def __init__(self, config: RecurrentConfig) -> None:
        """Makes a model with random weights. `from_pretrained` also puts a new head on a language model.

        Args:
            config: its shape, with `num_labels`, and optionally `classifier_dropout`.
        """
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = self.backbone_class(config)
        dropout = getattr(config, "classifier_dropout", None)
        self.dropout = nn.Dropout(DROPOUT if dropout is None else dropout)
        self.score = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> TokenClassifierOutput | tuple[Any, ...]:
        """The scores of every token.

        Args:
            input_ids: [batch, length].
            attention_mask: [batch, length], zero at padding, which may be anywhere.
            position_ids: [batch, length]. A restart begins another packed document.
            inputs_embeds: [batch, length, hidden], in place of `input_ids`.
            labels: [batch, length], each token's own class, and -100 where no loss is taken.
            return_dict: false gives a tuple.
            **kwargs: the backbone's options, such as `output_hidden_states`.

        Returns:
            `logits`, [batch, length, labels], and with `labels` the `loss`.
        """
        real = self._real_tokens(the_input(input_ids, inputs_embeds), attention_mask)
        output = self._read(input_ids, inputs_embeds, real, kwargs | {"position_ids": position_ids})
        logits = self.score(self.dropout(output.last_hidden_state))
        loss = None if labels is None else self.loss_function(logits, labels, self.config)
        return self._as_asked(TokenClassifierOutput(loss, logits, output.hidden_states), return_dict)
