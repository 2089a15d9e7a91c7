"""A pretraining corpus of any size: tokenized once into an Arrow file, which `datasets` maps into memory."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase

from read_twice.support.files import staged, write_text
from read_twice.training.checkpoints import last_whole_checkpoint
from read_twice.training.corpus import cut_into_blocks, documents_in
from read_twice.training.job import TrainingJob
from read_twice.training.provenance import examples_digest, tokenizer_digest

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

    schema, blocks = pyarrow.schema({"input_ids": pyarrow.list_(pyarrow.int32())}), iter(blocks)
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
    output, is_finished = Path(job.training.output_dir), False
    made_of = [repr(job.data), [*map(_stamps, job.data.names)], tokenizer_digest(tokenizer), column, size]
    path = output / FOLDER / f"{hashlib.sha256(json.dumps(made_of).encode()).hexdigest()[:16]}.arrow"
    was_there, had_output, earlier = path.exists(), output.exists(), last_whole_checkpoint(output)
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
