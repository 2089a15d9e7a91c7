"""Fine-tunes any causal language model on tool calls, in the prompts that the evaluation uses."""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.base import slots_of
from read_twice.data.records import Sources
from read_twice.prompting.tool_prompts import record_style
from read_twice.studies.tools.conversations import usable_turns
from read_twice.studies.tools.overlap import Overlap
from read_twice.studies.tools.training_set import Sampling, TrainingData, answer_collator, answer_ends
from read_twice.training.adapting import adapted, require_trainable_gates
from read_twice.training.corpus import TokenizedSet
from read_twice.training.job import Job
from read_twice.training.preview import print_example
from read_twice.training.run import train
from read_twice.training.stops import SaveStopsCallback, add_stops


def fine_tune_on_calls(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    job: Job,
    *,
    sampling: Sampling,
    overlap: Overlap,
    max_records: int | None = None,
    lora_rank: int | None = None,
    train_gates: bool = False,
) -> None:
    """Trains on the turns that are not in `overlap`, says which were dropped, and saves the model or its adapter."""

    def examples(sources: Sources) -> TokenizedSet:
        turns, listed = usable_turns(sources, max_records, job.training.should_log)
        data = TrainingData(turns, listed, overlap)
        kept, dropped = data.examples(tokenizer, sampling, job.training.seed, slots_of(model.config))
        if job.training.should_log:
            print(dropped, end="")
        return kept

    if train_gates:
        require_trainable_gates(model, job, lora_rank)
    record_style(tokenizer, sampling.prompting)
    collator = answer_collator(model, tokenizer, job.packing)
    callbacks = job.prepare_gates(model) + ([SaveStopsCallback()] if lora_rank else [])
    training_set, held_out = examples(job.data), None if job.held_out is None else examples(job.held_out)
    if job.training.should_log:
        print_example(training_set[0], tokenizer)
    add_stops(model, answer_ends(tokenizer))
    trained, more = adapted(model, lora_rank, train_gates, names_targets=True)
    train(
        job.training,
        job.checkpoint,
        [*more, *callbacks],
        model=trained,
        flags=job.flags,
        processing_class=tokenizer,
        data_collator=collator,
        train_dataset=training_set,
        eval_dataset=held_out,
    )
