"""Pretraining on plain text: a corpus of any size in an Arrow file, a new model with its tokenizer, and the run."""

import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.base import RecurrentConfig
from read_twice.configuration.gated_ssm import GatedSSMConfig
from read_twice.configuration.jrt import JRTConfig
from read_twice.support.checks import require
from read_twice.support.files import staged, write_text
from read_twice.training.callbacks import JRTCallback
from read_twice.training.collators import DataCollatorForJRT, Features
from read_twice.training.corpus import blocks, cut_into_blocks, documents_in, train_tokenizer
from read_twice.training.job import TrainingJob
from read_twice.training.muon import Muon
from read_twice.training.resuming import examples_digest, last_whole_checkpoint, tokenizer_digest
from read_twice.training.run import train

FOLDER = "_blocks"  # in the run's. Trainer uploads nothing that starts so.
WRITTEN_TOGETHER = 2**18  # tokens


class BlockFile(Dataset[dict[str, Tensor]]):
    """`digest` is `examples_digest`, kept beside the file so that a resumed run need not read it all."""

    def __init__(self, path: Path) -> None:
        import datasets

        self.rows = datasets.Dataset.from_file(str(path))
        if not (note := path.with_suffix(".txt")).exists():
            write_text(note, examples_digest(self))
        self.digest = note.read_text("utf-8")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"input_ids": torch.tensor(self.rows[int(index)]["input_ids"])}


def _write(path: Path, blocks: Iterable[list[int]], size: int) -> None:
    import pyarrow

    schema = pyarrow.schema({"input_ids": pyarrow.list_(pyarrow.int32())})
    blocks = iter(blocks)
    with staged(path) as draft, pyarrow.ipc.new_stream(str(draft), schema) as writer:
        while batch := list(itertools.islice(blocks, 1 + WRITTEN_TOGETHER // size)):
            writer.write_table(pyarrow.table({"input_ids": batch}, schema))


def _stamps(name: str) -> list[tuple[str, int, int]]:
    """Of a file, or of those in a data set's folder. A hub id has none."""
    paths = sorted(Path(name).rglob("*")) if os.path.isdir(name) else [Path(name)]
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]


@contextmanager
def stored_blocks(job: TrainingJob, tokenizer: PreTrainedTokenizerBase, column: str, size: int) -> Iterator[BlockFile]:
    """The main process tokenizes. The file is removed at the end, unless the run has stopped and can be resumed."""
    output = Path(job.training.output_dir)
    is_finished = False
    made_of = [repr(job.data), [*map(_stamps, job.data.names)], tokenizer_digest(tokenizer), column, size]
    path = output / FOLDER / f"{hashlib.sha256(json.dumps(made_of).encode()).hexdigest()[:16]}.arrow"
    was_there = path.exists()
    had_output = output.exists()
    earlier = last_whole_checkpoint(output)
    try:
        with job.training.main_process_first(local=False):
            if not path.exists():
                _write(path, cut_into_blocks(documents_in(job.data, column), tokenizer, size, "--block-size"), size)
            blocks = BlockFile(path)
        yield blocks
        job.training.distributed_state.wait_for_everyone()
        is_finished = True
    finally:
        latest = last_whole_checkpoint(output)
        has_a_checkpoint_of_it = was_there or (latest is not None and latest != earlier)
        if job.training.should_save and (is_finished or not has_a_checkpoint_of_it):
            for own in path.parent.glob("*" if is_finished else f"{path.stem}.*"):
                own.unlink()
            with suppress(OSError):  # it holds another run's
                path.parent.rmdir()
            if not had_output and output.exists() and not any(output.iterdir()):
                output.rmdir()


ARCHITECTURES = ("jrt", "based", "gated-ssm", "transformer")
CONFIGS = {"gated-ssm": GatedSSMConfig, "transformer": LlamaConfig}
DEFAULT_TOKENIZER = "openai-community/gpt2"


def new_tokenizer(documents: Iterable[str], size: int | None, name: str | None) -> PreTrainedTokenizerBase:
    """A BPE of `size` tokens trained on the documents, or else the one in the folder or hub id `name`, or GPT-2's."""
    if size:
        return train_tokenizer(documents, size)
    return AutoTokenizer.from_pretrained(name or DEFAULT_TOKENIZER)


def new_model(
    architecture: str, tokenizer: PreTrainedTokenizerBase, block_size: int, overrides: Mapping[str, Any]
) -> PreTrainedModel:
    """A small untrained model of one of `ARCHITECTURES`. `overrides` replace fields of its config."""
    rows = (len(tokenizer) // 8 + 1) * 8  # a multiple of 8 that leaves a row for the mask token
    fields = {"hidden_size": 256, "num_hidden_layers": 6, "vocab_size": rows, "unpadded_vocab_size": len(tokenizer)}
    fields |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config_class = CONFIGS.get(architecture, JRTConfig)
    if config_class is LlamaConfig:  # the JRT paper's baseline has Llama's rotary positions, RMSNorm and SwiGLU
        del fields["unpadded_vocab_size"]
        fields |= {"vocab_size": len(tokenizer), "num_attention_heads": 4, "max_position_embeddings": block_size}
        fields |= {"intermediate_size": 2 * overrides.get("hidden_size", 256), "tie_word_embeddings": True}
    if config_class is JRTConfig:
        fields |= {"num_attention_heads": 4, "use_encoder": architecture == "jrt", "encoder_length": block_size}
    if architecture == "jrt":
        fields["mask_token_id"] = rows - 1
    unknown = overrides.keys() - {field.name for field in dataclasses.fields(config_class)}
    require(not unknown, f"--set names {', '.join(sorted(unknown))}, which {config_class.__name__} does not have.")
    config = config_class(**fields | dict(overrides))
    require(config.vocab_size >= len(tokenizer), f"`vocab_size` must hold the tokenizer's {len(tokenizer)} tokens.")
    return AutoModelForCausalLM.from_config(config)


def pretrain(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    job: TrainingJob,
    *,
    text_column: str,
    block_size: int,
    prefix_length: int | None,
    mlm_probability: float,
    prefix_share: float = 1.0,
    uses_muon: bool = False,
) -> None:
    """Trains on blocks of `block_size` tokens, and saves the model. The prefix's arguments go to the collator."""
    collator = DataCollatorForJRT(
        model.config, prefix_length, mlm_probability, job.packing, job.training.seed, prefix_share
    )
    held_out = None
    if job.held_out is not None:
        # Every architecture is scored on the second half of each block, which no encoder has seen.
        held_out = blocks(documents_in(job.held_out, text_column), tokenizer, block_size, block_size // 2)
    training = job.training
    callbacks = [JRTCallback(collator), *job.prepare_gates(model)]
    optimizer = Muon(model.to(training.device), training.learning_rate, training.weight_decay) if uses_muon else None

    def for_a_transformer(features: Features) -> dict[str, Tensor]:
        return {name: value for name, value in collator(features).items() if name != "prefix_mask"}

    with stored_blocks(job, tokenizer, text_column, block_size) as training_set:
        train(
            training,
            job.checkpoint,
            callbacks,
            model=model,
            flags=job.flags,
            processing_class=tokenizer,
            data_collator=collator if isinstance(model.config, RecurrentConfig) else for_a_transformer,
            train_dataset=training_set,
            eval_dataset=held_out,
            optimizers=(optimizer, None),
        )
