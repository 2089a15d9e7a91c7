"""A whole distillation in three stages. Each leaves a file in a work folder, and is skipped if that is there."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TrainingArguments, set_seed

from read_twice.conversion.branch_file import join, teacher_digest, write_branches
from read_twice.conversion.convert import save_beside
from read_twice.conversion.distill.budget import ComputeBudget, Meter
from read_twice.conversion.distill.examples import Examples, hold_out
from read_twice.conversion.distill.probe import rank_layers
from read_twice.conversion.distill.transfer import fit_branches
from read_twice.conversion.distill.tuning import Episodes, tune
from read_twice.conversion.loading import load_tokenizer
from read_twice.conversion.teacher import PRESETS, Preset, build_hybrid, hybrid_config, load_teacher
from read_twice.modeling_jrt.model import JRTForCausalLM
from read_twice.support.checks import require
from read_twice.support.settings import claim, write_json
from read_twice.training.resuming import decisive_flags, tokenizer_digest

VERSION = 1  # of the work folder
SEARCH_SHARE, FIT_SHARE, TUNE_SHARE = 0.08, 0.17, 0.75  # of the budget


def run_stages(
    teacher: PreTrainedModel,
    digest: str,
    examples: Examples,
    preset: Preset,
    budget: ComputeBudget,
    training: TrainingArguments,
    recall_layers: Sequence[int] | None = None,
) -> Path:
    """Works in `training.output_dir`, and returns the file of trained branches. `digest` is the teacher's."""
    folder = Path(training.output_dir)
    state = training.distributed_state
    depth = teacher.config.num_hidden_layers
    ranked, fitted, tuned = (folder / name for name in ("layers.json", "fitted.safetensors", "branches.safetensors"))
    done = {path for path in (ranked, fitted, tuned) if path.exists()}
    state.wait_for_everyone()

    def finish(name: str, meter: Meter, **found: Any) -> None:
        if state.is_main_process:
            write_json(folder / f"{name}.json", {"seconds": meter.seconds, "tokens": meter.tokens} | found)
        state.wait_for_everyone()

    if recall_layers is None:
        if ranked not in done:
            windows = Preset(preset.window, 0, preset.window, 0).layers(depth, ())
            model = build_hybrid(teacher, hybrid_config(teacher, windows, None))
            meter = Meter(budget.share(SEARCH_SHARE), "Finding the recall layers")
            finish("layers", meter, ranking=rank_layers(model, examples, meter, training.seed))
        recall_layers = json.loads(ranked.read_bytes())["ranking"][: max(1, round(depth * preset.layer_share))]

    if fitted not in done:
        set_seed(training.seed)
        model = build_hybrid(
            teacher, hybrid_config(teacher, preset.layers(depth, recall_layers), preset.encoder_length)
        )
        meter = Meter(budget.share(FIT_SHARE), "Fitting the branches")
        fit_branches(model, examples, meter, training.seed)
        if state.is_main_process:
            write_branches(fitted, model, digest, torch.float32)
        finish("fitting", meter)

    if tuned not in done:
        model = join(teacher, fitted, digest)
        lanes = training.world_size * training.per_device_train_batch_size
        data = Episodes(examples, preset.recall_share, training.seed, lanes)
        meter = tune(model, teacher, data, budget.share(TUNE_SHARE), training)
        if state.is_main_process:
            write_branches(tuned, model, digest, torch.bfloat16)
        finish("tuning", meter)
    return tuned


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
        self.recipe = recipe
        self.preset = PRESETS[recipe.preset]
        self.training = training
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
        recipe = self.recipe
        known = teacher_digest(self.teacher)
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
        recipe = self.recipe
        state = self.training.distributed_state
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
