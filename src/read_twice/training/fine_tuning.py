"""Supervised fine-tuning of any causal model, in full or with LoRA. `sft` and `tools sft` each give it examples."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor
from transformers import (
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainingArguments,
)

from read_twice.configuration.base import RecurrentConfig
from read_twice.runtime.labels import IGNORE
from read_twice.support.checks import require
from read_twice.text.conversations import COLUMNS
from read_twice.text.records import Sources
from read_twice.training.adapting import adapted, require_trainable_gates
from read_twice.training.answers import Reading, answers
from read_twice.training.chats import AnswerEncoder
from read_twice.training.collators import DataCollatorForSFT, Features
from read_twice.training.corpus import TokenizedSet
from read_twice.training.job import TrainingJob
from read_twice.training.run import train
from read_twice.training.tally import Tally

MAX_SHOWN = 1600  # characters of the prompt, and of the answer
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def print_example(example: Mapping[str, Tensor], tokenizer: PreTrainedTokenizerBase) -> None:
    ids = example["input_ids"]
    is_learned = example["labels"] != IGNORE
    prompt, answer = (
        _shortened(tokenizer.decode(part, clean_up_tokenization_spaces=False))
        for part in (ids[~is_learned], ids[is_learned])
    )
    text = CONTROLS.sub(lambda found: repr(found[0])[1:-1], f"{prompt}>>>{answer}<<<")
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(f"The first example. The model learns its {int(is_learned.sum()):,} tokens between >>> and <<<.\n")
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="\n\n", flush=True)


def _shortened(text: str) -> str:
    if len(text) <= MAX_SHOWN:
        return text
    return f"{text[: MAX_SHOWN // 2]}[... {len(text) - MAX_SHOWN:,} characters ...]{text[-MAX_SHOWN // 2 :]}"


def _listed(tokens: int | Iterable[int] | None) -> list[int]:
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else list(tokens)


def stops_of(model: PreTrainedModel) -> list[int]:
    return _listed(model.generation_config.eos_token_id)


def add_stops(model: PreTrainedModel, tokens: int | Iterable[int] | None) -> None:
    own = stops_of(model)
    if new := sorted(set(_listed(tokens)) - set(own)):
        model.generation_config.eos_token_id = own + new


class SaveStopsCallback(TrainerCallback):
    """PEFT saves no generation config, so this puts one with the model's stops beside the adapter."""

    def on_train_end(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        model = kwargs["model"]
        strategy = getattr(model.generation_config, "prefix_strategy", None)
        fields = {"eos_token_id": stops_of(model), "prefix_strategy": strategy}
        if args.should_save and any(fields.values()):
            GenerationConfig(**{name: value for name, value in fields.items() if value}).save_pretrained(
                args.output_dir
            )


# From some records to their examples, and the tokens with which those examples' answers end.
MakeExamples = Callable[[Sources], tuple[TokenizedSet, Collection[int]]]


def answer_collator(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    packing: bool = False,
    *,
    left_pad: bool = False,
    has_adapter: bool = False,
    keeps_all_logits: bool = False,
) -> Callable[[Features], dict[str, Any]]:
    """Batches for any causal model. No loss is taken before a batch's first answer, so no logits are computed there.

    An adapter cannot turn its base's left padding off, so with `has_adapter` prompts are padded as the base pads them.
    """
    is_ours = isinstance(model.config, RecurrentConfig)
    require(is_ours or not packing, "--packing needs a model that our own classes load, which keep documents apart.")
    pads = left_pad or (has_adapter and _pads_prompts(model))
    collator = DataCollatorForSFT(tokenizer, packing, model.config if pads else None)
    unwrapped = model.get_base_model() if hasattr(model, "get_base_model") else model
    skips_logits = not keeps_all_logits and "logits_to_keep" in inspect.signature(unwrapped.forward).parameters

    def collate(features: Features) -> dict[str, Any]:
        batch: dict[str, Any] = collator(features)
        if not is_ours:
            batch.pop("prefix_mask", None)
        if skips_logits:
            is_supervised = (batch["labels"] != IGNORE).any(0)  # [length]
            batch["logits_to_keep"] = len(is_supervised) - max(0, int(is_supervised.long().argmax()) - 1)
        if skips_logits and not is_ours:  # transformers' models expect as many labels as logits
            batch["labels"] = batch["labels"][:, -batch["logits_to_keep"] :]
        return batch

    return collate


def _pads_prompts(model: PreTrainedModel) -> bool:
    return getattr(model.generation_config, "prefix_strategy", None) == "left_pad"


def conversation_examples(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    job: TrainingJob,
    *,
    max_length: int,
    has_adapter: bool,
    skip_bad_records: bool = False,
    reading: Reading | None = None,
) -> MakeExamples:
    """Makes an example of each answer in conversations, prompts with completions, or questions about texts.

    Args:
        model: the model that will be trained.
        tokenizer: its tokenizer.
        job: the run.
        max_length: answers that end after this many tokens are left out, with a warning.
        has_adapter: whether only an adapter trains.
        skip_bad_records: counts the records that cannot be used, instead of refusing the first.
        reading: how questions are put.
    """
    encode = AnswerEncoder(tokenizer)
    # PEFT loads an adapter without its generation config, so its answers must also hold a stop that its base knows.
    base_stops = stops_of(model) if has_adapter else []

    def make_examples(sources: Sources) -> tuple[TokenizedSet, Collection[int]]:
        tally = Tally(skip_bad_records, "(--skip-bad-records leaves such records out.)")
        kept = answers(sources.records(COLUMNS, tally.refuse), encode, max_length, tally, base_stops, reading)
        if job.training.should_log:
            tally.report()
        return kept, encode.stops

    return make_examples


def fine_tune(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    job: TrainingJob,
    make_examples: MakeExamples,
    *,
    lora_rank: int | None = None,
    train_gates: bool = False,
    left_pad: bool = False,
) -> None:
    """Trains on the examples' answers, and saves the model or its adapter.

    Args:
        model: any causal language model.
        tokenizer: the model's tokenizer.
        job: the data and Trainer's arguments.
        make_examples: turns the job's records into examples.
        lora_rank: trains an adapter of this rank instead of all weights.
        train_gates: trains the gates beside the adapter.
        left_pad: pads a JRT's short prompts as the official models do, in training and afterwards.
    """
    if train_gates:
        require_trainable_gates(model, job, lora_rank)
    collator = answer_collator(
        model,
        tokenizer,
        job.packing,
        left_pad=left_pad,
        has_adapter=bool(lora_rank),
        keeps_all_logits=bool(job.training.label_smoothing_factor),  # Trainer then takes the loss itself
    )
    if left_pad:
        require(
            not lora_rank or _pads_prompts(model),
            "An adapter cannot make its base left-pad. Drop --left-pad, or train all weights without --lora.",
        )
        model.generation_config.prefix_strategy = "left_pad"

    training_set, stops = make_examples(job.data)
    held_out = None if job.held_out is None else make_examples(job.held_out)[0]
    if job.training.should_log:
        print_example(training_set[0], tokenizer)
    add_stops(model, stops)

    callbacks = job.prepare_gates(model) + ([SaveStopsCallback()] if lora_rank else [])
    trained, for_gates = adapted(model, job, lora_rank, train_gates)
    train(
        job.training,
        job.checkpoint,
        [*for_gates, *callbacks],
        model=trained,
        flags=job.flags,
        processing_class=tokenizer,
        data_collator=collator,
        train_dataset=training_set,
        eval_dataset=held_out,
    )
