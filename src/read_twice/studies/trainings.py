"""The `Trainer` runs of a study. Each is tied to its settings, resumes, and is done only once."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import TrainingArguments, set_seed

from read_twice.support.settings import claim
from read_twice.training.resuming import decisive_flags, is_whole, last_whole_checkpoint


@dataclass(frozen=True)
class Trainings:
    """`arguments` makes a run's `TrainingArguments` from its folder and fields, and `flags` are the user's changes."""

    arguments: Callable[..., TrainingArguments]
    flags: Sequence[str]

    def claim(self, folder: Path, settings: dict[str, Any], version: int) -> None:
        """Records the settings in a new folder, or checks that they are the folder's own."""
        with PartialState().main_process_first():
            claim(folder, settings, version, compared_as={"flags": decisive_flags})

    def train_once(
        self, folder: Path, fields: dict[str, Any], work: Callable[[TrainingArguments, str | None], None], seed: int = 0
    ) -> None:
        """Unless `folder` holds a finished run, calls `work` with the arguments and a checkpoint to resume from.

        `seed` is added to Trainer's own.
        """
        is_done = is_whole(folder)
        PartialState().wait_for_everyone()
        if is_done:
            return
        training = self.arguments(folder, **{"save_steps": 100, "save_total_limit": 2} | fields)
        training.seed += seed
        set_seed(training.seed)
        work(training, last_whole_checkpoint(folder))
        for checkpoint in folder.glob("checkpoint-*") if training.should_save else ():
            shutil.rmtree(checkpoint)
        PartialState().wait_for_everyone()
