"""Collators for pretraining and for supervised fine-tuning. Both serve JRT, Based and GatedSSM models alike."""

import random
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedTokenizerBase

from read_twice.configuration.base import RecurrentConfig
from read_twice.configuration.jrt import JRTConfig
from read_twice.runtime.labels import IGNORE
from read_twice.support.checks import is_number, require, require_integer
from read_twice.text.conversations import NO_COLUMNS, read_conversation
from read_twice.text.records import with_plain_keys
from read_twice.text.tables import from_arrow
from read_twice.text.templates import set_chat_template
from read_twice.training.chats import AnswerEncoder
from read_twice.training.examples import Example, collate, documents

Features = Sequence[Mapping[str, Any]]


class DataCollatorForJRT:
    """The paper's objective: masked tokens in a prefix, and next tokens after it. Records need `input_ids`.

    Args:
        config: the model's config. A model without an encoder gets plain next-token batches.
        prefix_length: the paper's fixed prefix. By default each document draws its own, uniformly from 1 to
            `config.encoder_length` or its length less one, so that the model learns prompts of any length.
        mlm_probability: the share of the prefix that is masked.
        packing: joins the batch into one row instead of padding it.
        seed: draws depend on this, `epoch` and the document alone, so batching, processes and resuming change nothing.
        prefix_share: the share of documents that get such a prefix. The others have a prefix of one token, so that all
            their next tokens are learned.

    A record whose `labels` leave its start unsupervised keeps that start as its prefix, unmasked.
    """

    def __init__(
        self,
        config: RecurrentConfig,
        prefix_length: int | None = None,
        mlm_probability: float = 0.15,
        packing: bool = False,
        seed: int = 0,
        prefix_share: float = 1.0,
    ) -> None:
        require(is_number(mlm_probability) and 0 <= mlm_probability < 1, "`mlm_probability` must be in [0, 1).")
        require(is_number(prefix_share) and 0 < prefix_share <= 1, "`prefix_share` must be above 0 and at most 1.")
        self.has_encoder = getattr(config, "has_encoder", False)
        self.limit = config.encoder_length if self.has_encoder else None
        self.mask_token_id = getattr(config, "mask_token_id", None)
        self.mlm_probability = mlm_probability if self.has_encoder else 0.0
        require(
            self.mask_token_id is not None or not self.mlm_probability,
            "Masking needs `mask_token_id` in the config: a row of the vocabulary that the tokenizer never produces. "
            "Set it, or pass `mlm_probability=0`.",
        )
        if prefix_length is not None:
            require_integer("prefix_length", prefix_length)
            require(
                self.limit is None or prefix_length <= self.limit,
                f"`prefix_length` ({prefix_length}) exceeds the model's `encoder_length` ({self.limit}).",
            )
        self.prefix_length = prefix_length
        self.packing = packing
        self.seed = seed
        self.epoch = 0
        self.prefix_share = prefix_share

    def __call__(self, features: Features) -> dict[str, Tensor]:
        """Draws each document's prefix and masks, and builds a batch.

        Args:
            features: records with `input_ids`, and optionally `labels`, `attention_mask` or TRL's `seq_lengths`.

        Returns:
            The model's inputs, each [batch, length]: `input_ids`, `labels` and `prefix_mask`; `attention_mask`, or
            `position_ids` if packed into one row; and with masking, `mlm_targets` and `mlm_weights`.
        """
        require(all("input_ids" in feature for feature in features), "Records need `input_ids`; tokenize them first.")
        return collate([self._example(*part) for feature in features for part in documents(feature)], self.packing)

    def _example(self, ids: Tensor, supervised: Tensor | None) -> Example:
        if supervised is not None and not supervised[1:].all():
            return Example(ids, ids.masked_fill(~supervised, IGNORE), int((supervised.cumsum(0) == 0).sum()))
        longest = min(len(ids) - 1, self.prefix_length or self.limit or len(ids))
        seed = zlib.crc32(ids.numpy().tobytes(), zlib.crc32(f"{self.seed} {self.epoch}".encode()))
        is_causal = random.Random(seed).random() >= self.prefix_share
        if is_causal:
            longest = min(longest, 1)  # not 0: DDP needs a gradient for the encoder from every batch
        if not self.has_encoder or longest < 1:
            return Example.supervised_from(ids, longest if self.prefix_length else 0)

        generator = torch.Generator().manual_seed(seed)
        prefix = longest if self.prefix_length else int(torch.randint(1, longest + 1, (), generator=generator))
        example = Example.supervised_from(ids, prefix)
        if self.mlm_probability:
            masked = torch.zeros_like(ids, dtype=torch.bool)
            count = 0 if is_causal else round(self.mlm_probability * prefix)
            masked[torch.randperm(prefix, generator=generator)[:count]] = True
            example.input_ids = ids.masked_fill(masked, self.mask_token_id or 0)
            # Supervised tokens for each masked one, on average over this document's possible prefixes.
            prefixes = torch.arange(longest if self.prefix_length else 1, longest + 1, dtype=torch.float64)
            weight = (len(ids) - prefixes).sum() / (self.mlm_probability * prefixes).round().sum().clamp(min=1)
            example.extra = {"mlm_targets": ids.masked_fill(~masked, IGNORE), "mlm_weights": masked * weight.float()}
        return example


class DataCollatorForSFT:
    """Supervises answers only, and makes each answer's prompt its prefix.

    Records hold `prompt` and `completion` (texts or lists of messages), or a conversation in OpenAI's, ShareGPT's,
    Alpaca's or xLAM's format, or `context`, `question` and `answers`, or `input_ids` with `labels`, `completion_mask`
    or `assistant_masks`. A chat gives one example for each answer, except those with a `weight` of 0. Nothing is
    truncated here; a converted model selects from a long prompt itself.

    Args:
        tokenizer: the model's tokenizer.
        packing: joins the batch into one row instead of padding it.
        left_pad_for: a JRT config, to pad short prompts to its `encoder_length` as `prefix_strategy="left_pad"` does.
            Without it, training turns that strategy off.
        chat_template: changes the tokenizer's template, so save the tokenizer afterwards. "with-tools" teaches it to
            show tools, calls and results; "plain" is a simple one that shows them too; anything else is a Jinja file.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        packing: bool = False,
        left_pad_for: JRTConfig | None = None,
        chat_template: str | None = None,
    ) -> None:
        require(
            left_pad_for is None
            or None not in (getattr(left_pad_for, name, None) for name in ("encoder_length", "prefix_pad_token_id")),
            "Left padding needs a JRT config with `encoder_length` and `prefix_pad_token_id`.",
        )
        self.tokenizer = tokenizer
        self.packing = packing
        self.left_pad_for = left_pad_for
        if chat_template is not None:
            set_chat_template(tokenizer, chat_template)
        self.encode = AnswerEncoder(tokenizer)

    def __call__(self, features: Features) -> dict[str, Tensor]:
        """Tokenizes the records that need it, and builds a batch.

        Args:
            features: records in any of the forms that the class describes.

        Returns:
            The model's inputs, each [answers, length]: `input_ids`, `labels` and `prefix_mask`; `attention_mask`, or
            `position_ids` if packed into one row; and with left padding, `official_mask`.
        """
        examples: list[Example] = []
        for feature in features:
            examples += _tokenized_answers(feature) if "input_ids" in feature else self._raw_answers(feature)
        require(examples, "No record of this batch has an answer to learn; filter such records out of the data set.")
        if self.left_pad_for is not None:
            examples = [_left_padded(example, self.left_pad_for) for example in examples]
        return collate(examples, self.packing)

    def _raw_answers(self, feature: Mapping[str, Any]) -> list[Example]:
        examples, remarks = self.encode(read_conversation(with_plain_keys(from_arrow(feature))))
        for remark in remarks:
            warnings.warn(f"Some records have {remark}.", stacklevel=1)
        return [self._with_end_of_text(example) for example in examples]

    def _with_end_of_text(self, example: Example) -> Example:
        """A model may stop only at that, and not at its template's end of a turn, and a collator cannot tell it to."""
        end = self.tokenizer.eos_token_id
        if end is None or end in example.input_ids[example.prefix :]:
            return example
        return Example.supervised_from(F.pad(example.input_ids, (0, 1), value=end), example.prefix)


def _left_padded(example: Example, config: JRTConfig) -> Example:
    pads = max(0, (config.encoder_length or 0) - example.prefix)
    ids = F.pad(example.input_ids, (pads, 0), value=config.prefix_pad_token_id)
    labels = F.pad(example.labels, (pads, 0), value=IGNORE)
    return Example(ids, labels, pads + example.prefix, {"official_mask": torch.arange(len(ids)) >= pads})


def _tokenized_answers(feature: Mapping[str, Any]) -> Iterator[Example]:
    """One example for each unbroken run of supervised tokens."""
    for ids, supervised in documents(feature):
        if supervised is None or supervised.all():
            raise ValueError(
                "A tokenized record does not say where its answer is, so it has no prefix. Give it `labels` of -100 on "
                "the prompt (with TRL: `completion_only_loss` or `assistant_only_loss`), or pass the raw records. "
                + NO_COLUMNS
            )
        edges = F.pad(supervised.long(), (1, 1)).diff().nonzero().reshape(-1, 2).tolist()
        for start, end in edges or [[len(ids), len(ids)]]:
            yield Example.supervised_from(ids[:end], start)
