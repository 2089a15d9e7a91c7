"""A whole distillation: from a teacher's name and some text to a saved model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import TrainingArguments

from read_twice.conversion.branch_file import join, teacher_digest
from read_twice.conversion.convert import save_beside
from read_twice.conversion.distill.budget import ComputeBudget
from read_twice.conversion.distill.examples import Examples, hold_out
from read_twice.conversion.distill.stages import VERSION, run_stages
from read_twice.conversion.loading import load_tokenizer
from read_twice.conversion.teacher import PRESETS, load_teacher
from read_twice.modeling_jrt.model import JRTForCausalLM
from read_twice.support.checks import require
from read_twice.support.settings import claim
from read_twice.training.provenance import decisive_flags, tokenizer_digest


@dataclass(frozen=True)
class Recipe:
    """What a run was asked for. Its work folder records this, and resumes only with the same.

    Args:
        preset: a name in `PRESETS`.
        minutes: of training, unless `tokens` is given.
        tokens: of training.
        length: typical tokens in an example.
        recall_layers: counted from 0; None searches for them.
        trainer_flags: what the user changed of Trainer's arguments.
    """

    preset: str
    minutes: float
    tokens: int | None
    length: int
    recall_layers: Sequence[int] | None
    trainer_flags: Sequence[str]

    @property
    def budget(self) -> ComputeBudget:
        return ComputeBudget(tokens=self.tokens) if self.tokens else ComputeBudget(seconds=60 * self.minutes)


class Distillation:
    """Loads and checks the teacher and the text. Nothing is written before `run`.

    Args:
        teacher: a folder or hub id.
        documents: plain text. Its last twentieth is not trained on, and is kept as `held_out`.
        recipe: the layout and the budget.
        training: Trainer's arguments. Their `output_dir` is the work folder.
        tokenizer: a folder or hub id, if the teacher has no tokenizer of its own.
    """

    def __init__(
        self,
        teacher: str,
        documents: Iterable[str],
        recipe: Recipe,
        training: TrainingArguments,
        tokenizer: str | None = None,
    ) -> None:
        self.recipe, self.preset, self.training = recipe, PRESETS[recipe.preset], training
        self.teacher = load_teacher(teacher).to(training.device)
        self.tokenizer = load_tokenizer(teacher, self.teacher.config, tokenizer)
        depth = self.teacher.config.num_hidden_layers
        layers_exist = all(0 <= layer < depth for layer in recipe.recall_layers or ())
        require(layers_exist, f"--recall-layers must lie between 0 and {depth - 1}.")
        self.documents, self.held_out = hold_out(documents)
        self.examples = Examples(self.documents, self.tokenizer, recipe.length)
        self.examples.recall("a check that the text can be asked about")

    def run(self, destination: Path, data_digest: str) -> JRTForCausalLM:
        """Trains, or resumes, and saves the model in `destination`. `data_digest` identifies `documents`."""
        recipe, known = self.recipe, teacher_digest(self.teacher)
        self._claim_work_folder(known, data_digest)
        branches = run_stages(
            self.teacher, known, self.examples, self.preset, recipe.budget, self.training, recipe.recall_layers
        )
        model = join(self.teacher, branches, known)
        is_saved = (destination / "config.json").exists()
        if self.training.distributed_state.is_main_process and not is_saved:
            save_beside(model, self.tokenizer, destination)
        return model

    def _claim_work_folder(self, teacher: str, data: str) -> None:
        recipe, state = self.recipe, self.training.distributed_state
        settings = {name: getattr(recipe, name) for name in ("preset", "minutes", "tokens", "length", "recall_layers")}
        settings |= {"teacher": teacher, "data": data, "trainer_flags": recipe.trainer_flags}
        settings["tokenizer"] = tokenizer_digest(self.tokenizer)
        state.wait_for_everyone()  # so that no process fills the folder before all have looked
        with state.main_process_first():
            claim(
                Path(self.training.output_dir),
                settings,
                VERSION,
                compared_as={"trainer_flags": decisive_flags},
                newer=["tokenizer"],
            )
