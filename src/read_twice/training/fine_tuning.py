"""Supervised fine-tuning on prompts with their completions, or on conversations, in full or with LoRA."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.chat.conversations import COLUMNS
from read_twice.configuration.base import RecurrentConfig
from read_twice.core.labels import IGNORE
from read_twice.data.records import Sources
from read_twice.hybrids.switch import PACKING_NEEDS, keeps_documents_apart
from read_twice.support.checks import require
from read_twice.training.adapting import adapted, require_trainable_gates
from read_twice.training.answers import answers
from read_twice.training.collators import DataCollatorForSFT, Features
from read_twice.training.corpus import TokenizedSet
from read_twice.training.job import Job
from read_twice.training.preview import print_example
from read_twice.training.reading import Reading
from read_twice.training.run import train
from read_twice.training.stops import SaveStopsCallback, add_stops, stops_of
from read_twice.training.tally import Tally


def _with_few_logits(collator: DataCollatorForSFT) -> Callable[[Features], dict[str, Any]]:
    """No loss is taken before a batch's first answer, and a small model's head is a fifth of its work."""

    def collate(features: Features) -> dict[str, Any]:
        batch = collator(features)
        is_supervised = (batch["labels"] != IGNORE).any(0)  # [length]
        return {**batch, "logits_to_keep": len(is_supervised) - max(0, int(is_supervised.long().argmax()) - 1)}

    return collate


def fine_tune(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    job: Job,
    *,
    max_length: int,
    lora_rank: int | None = None,
    train_gates: bool = False,
    left_pad: bool = False,
    chat_template: str | None = None,
    skip_bad_records: bool = False,
    reading: Reading | None = None,
) -> None:
    """Trains on the records' answers, and saves the model or its adapter.

    Args:
        model: a JRT, Based or GatedSSM model, or one of transformers' with gates.
        tokenizer: the model's tokenizer.
        job: the data and Trainer's arguments.
        max_length: answers that end after this many tokens are left out, with a warning.
        lora_rank: trains an adapter of this rank instead of all weights.
        train_gates: trains the gates beside the adapter.
        left_pad: pads a JRT's short prompts as the official models do, in training and afterwards.
        chat_template: as `DataCollatorForSFT` takes it.
        skip_bad_records: counts the records that cannot be used, instead of refusing the first.
        reading: how prompts are selected from, and how questions are put.
    """
    if train_gates:
        require_trainable_gates(model, job, lora_rank)
    require(keeps_documents_apart(model) or not job.packing, PACKING_NEEDS)

    collator = DataCollatorForSFT(tokenizer, job.packing, model.config if left_pad else None, chat_template)
    # PEFT loads an adapter without its generation config, so its answers must also hold a stop that its base knows.
    base_stops = stops_of(model) if lora_rank else []

    def examples(sources: Sources) -> TokenizedSet:
        tally = Tally(skip_bad_records, "(--skip-bad-records leaves such records out.)")
        kept = answers(sources.records(COLUMNS, tally.refuse), collator.encode, max_length, tally, base_stops, reading)
        if job.training.should_log:
            tally.report()
        return kept

    training_set, held_out = examples(job.data), None if job.held_out is None else examples(job.held_out)
    if job.training.should_log:
        print_example(training_set[0], tokenizer)
    add_stops(model, collator.encode.stops)
    if left_pad:
        model.generation_config.prefix_strategy = "left_pad"
    callbacks = job.prepare_gates(model) + ([SaveStopsCallback()] if lora_rank else [])
    # Label smoothing takes the loss itself, from the logits of every token.
    skips_logits = isinstance(model.config, RecurrentConfig) and not job.training.label_smoothing_factor
    trained, more = adapted(model, lora_rank, train_gates)
    train(
        job.training,
        job.checkpoint,
        [*more, *callbacks],
        model=trained,
        flags=job.flags,
        processing_class=tokenizer,
        data_collator=_with_few_logits(collator) if skips_logits else collator,
        train_dataset=training_set,
        eval_dataset=held_out,
    )
