"""The three stages of distillation. Each leaves a file in a work folder, and is skipped if that file is there."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TrainingArguments, set_seed

from read_twice.conversion.branch_file import join, write_branches
from read_twice.conversion.distill.budget import ComputeBudget, Meter
from read_twice.conversion.distill.examples import Examples
from read_twice.conversion.distill.layers import rank_layers
from read_twice.conversion.distill.transfer import fit_branches
from read_twice.conversion.distill.tuning import Episodes, tune
from read_twice.conversion.teacher import Preset, build_hybrid, hybrid_config
from read_twice.support.settings import write_json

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
    folder, state, depth = Path(training.output_dir), training.distributed_state, teacher.config.num_hidden_layers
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
        model, lanes = join(teacher, fitted, digest), training.world_size * training.per_device_train_batch_size
        data = Episodes(examples, preset.recall_share, training.seed, lanes)
        meter = tune(model, teacher, data, budget.share(TUNE_SHARE), training)
        if state.is_main_process:
            write_branches(tuned, model, digest, torch.bfloat16)
        finish("tuning", meter)
    return tuned
