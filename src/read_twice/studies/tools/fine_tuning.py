"""Fine-tunes any causal language model on tool calls, in the prompts that the evaluation uses."""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.base import slots_of
from read_twice.studies.tools.conversations import usable_turns
from read_twice.studies.tools.overlap import Overlap
from read_twice.studies.tools.training_set import Sampling, TrainingData, answer_ends
from read_twice.text.records import Sources
from read_twice.tools.prompts import record_style
from read_twice.training.corpus import TokenizedSet
from read_twice.training.fine_tuning import fine_tune
from read_twice.training.job import TrainingJob


def fine_tune_on_calls(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    job: TrainingJob,
    *,
    sampling: Sampling,
    overlap: Overlap,
    max_records: int | None = None,
    lora_rank: int | None = None,
    train_gates: bool = False,
) -> None:
    """Trains on the turns that are not in `overlap`, says which were dropped, and saves the model or its adapter."""

    def make_examples(sources: Sources) -> tuple[TokenizedSet, list[int]]:
        turns, listed = usable_turns(sources, max_records, job.training.should_log)
        data = TrainingData(turns, listed, overlap)
        kept, dropped = data.examples(tokenizer, sampling, job.training.seed, slots_of(model.config))
        if job.training.should_log:
            print(dropped, end="")
        return kept, answer_ends(tokenizer)

    record_style(tokenizer, sampling.prompting)
    fine_tune(model, tokenizer, job, make_examples, lora_rank=lora_rank, train_gates=train_gates)
