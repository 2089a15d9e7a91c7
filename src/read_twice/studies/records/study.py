"""Runs the recipe of `train-examples`: trains each model, asks it about records, and reports them together."""

import copy
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import torch
from accelerate import PartialState
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast, TrainingArguments

from read_twice.configuration.base import RecurrentConfig, has_encoder
from read_twice.conversion.loading import load_model
from read_twice.runtime.fingerprint import fingerprint
from read_twice.studies.records.call_lessons import PROMPTING, CallCurriculum, CallLessons
from read_twice.studies.records.evaluation import invented_questions, measure
from read_twice.studies.records.export import export
from read_twice.studies.records.lessons import Lesson, RecordLessons, Steps
from read_twice.studies.records.lexicon import Lexicon
from read_twice.studies.records.real import KINDS, Question, real_questions
from read_twice.studies.records.recipe import Course, Recipe
from read_twice.studies.records.report import Outcome, length_title, write_report
from read_twice.studies.records.tokenizer import train_copying_tokenizer
from read_twice.studies.records.training import TRAINER_FIELDS, new_copying_model, train_on_steps
from read_twice.studies.runner import Row, Runner, digest
from read_twice.studies.trainings import Trainings
from read_twice.support.checks import require
from read_twice.support.files import staged
from read_twice.tools.prompts import record_style

VERSION = 1  # of the folder


def run_names(recipe: Recipe) -> list[str]:
    """Returns the subfolder of each model that the recipe trains."""
    compared = [f"compared/{name}/seed-{seed}" for name in recipe.compared for seed in recipe.seeds_of(name)]
    return compared + [f"shipped/{name}" for name in recipe.shipped]


@dataclass
class RecordStudy:
    """With `for_development`, models are asked about the half of the real records on which recipes may be chosen."""

    folder: Path
    recipe: Recipe
    lexicon: Lexicon
    trainings: Trainings
    for_development: bool = False

    def run(self, only: Collection[str] | None = None) -> str:
        """Returns the report. With `only`, those of `run_names` are prepared for a later run, and none is written."""
        settings = {"study": "records", "text": digest(self.lexicon.prose), "vocab_size": self.recipe.vocab_size}
        self.trainings.claim(self.folder, settings, VERSION)
        require(self.real, f"This machine has none of these records to ask about: {', '.join(KINDS)}.")
        compared: dict[str, list[Outcome]] = {}
        shipped: dict[str, Outcome] = {}
        for name, course in self.recipe.compared.items():
            for seed in self.recipe.seeds_of(name):
                if only is None or f"compared/{name}/seed-{seed}" in only:
                    compared.setdefault(name, []).append(self._outcome(self._compared(name, seed), course))
        for name in self.recipe.shipped:
            if only is None or f"shipped/{name}" in only:
                shipped[name] = self._ship(name)
        if only is not None or not PartialState().is_main_process:
            return ""
        tokens = {count: self._mean_tokens(self.invented[length_title(count)]) for count in self.recipe.field_counts}
        return write_report(self.folder, compared, shipped, tokens)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        folder = self.folder / "tokenizer"
        with PartialState().main_process_first():
            if not folder.exists():
                with staged(folder) as draft:
                    train_copying_tokenizer(self.lexicon, self.recipe.vocab_size).save_pretrained(draft)
        return AutoTokenizer.from_pretrained(folder)

    @cached_property
    def real(self) -> dict[str, list[Question]]:
        """They are kept in the folder, so that all models get the same ones, whatever is installed meanwhile."""
        settings = {"limit": self.recipe.questions, "for_development": self.for_development}
        runner = Runner(self.folder / f"questions-{digest(settings)}", settings)

        def find(kinds: list[str]) -> list[Row]:
            return [{"questions": real_questions(kind, self.recipe.questions, self.for_development)} for kind in kinds]

        rows = runner.collect("real records", {kind: kind for kind in KINDS}, find)
        found = {kind: [Question(*asked) for asked in row["questions"]] for kind, row in zip(KINDS, rows, strict=True)}
        return {kind: questions for kind, questions in found.items() if questions}

    @cached_property
    def invented(self) -> dict[str, list[Question]]:
        count = self.recipe.questions_per_length
        return {length_title(n): invented_questions(self.lexicon, n, count) for n in self.recipe.field_counts}

    def _mean_tokens(self, questions: list[Question]) -> int:
        return round(fmean(map(len, self.tokenizer([asked.record for asked in questions]).input_ids)))

    def _compared(self, name: str, seed: int) -> Path:
        """Trains the model if that is not done, and returns its run's folder."""
        folder = self.folder / "compared" / name / f"seed-{seed}"
        course = self.recipe.compared[name]
        self._train(folder, new_copying_model(course, self.tokenizer, seed), course, seed)
        return folder

    def _ship(self, name: str) -> Outcome:
        folder = self.folder / "shipped" / name
        sequel = self.recipe.shipped[name]
        course = self.recipe.compared[sequel.start]
        course = replace(course, curriculum=sequel.curriculum, learning_rate=sequel.learning_rate)
        model = load_model(str(self._compared(sequel.start, 0) / "model"), dtype="float32").requires_grad_(True)
        self._train(folder, model, course, 0, sequel.calls)
        outcome = self._outcome(folder, course)
        example = self.folder / "examples" / name
        is_due = not example.exists() and not self.for_development  # a card gives the reported half's figures
        if is_due and PartialState().is_main_process:
            export(folder / "model", example, outcome, calls_tools=sequel.calls is not None)
        PartialState().wait_for_everyone()
        return outcome

    def _train(
        self, folder: Path, model: PreTrainedModel, course: Course, seed: int, calls: CallCurriculum | None = None
    ) -> None:
        settings = asdict(course) | {"calls": calls and asdict(calls), "start": fingerprint(model)}
        self.trainings.claim(folder, settings | {"flags": self.trainings.flags}, VERSION)
        plan = course.curriculum

        def work(training: TrainingArguments, checkpoint: str | None) -> None:
            tokenizer = copy.deepcopy(self.tokenizer)
            invent: Callable[[Random, float], Lesson]
            invent = RecordLessons(tokenizer, self.lexicon, plan, has_encoder(model.config))
            if calls is not None:
                invent = CallLessons(tokenizer, self.lexicon, calls, invent)
                record_style(tokenizer, PROMPTING)
            steps = Steps(invent, plan.steps, plan.tokens_per_step, training.seed)
            train_on_steps(model, tokenizer, course, steps, training, checkpoint)

        fields: dict[str, Any] = TRAINER_FIELDS | {"learning_rate": course.learning_rate, "seed": 0}
        self.trainings.train_once(folder / "model", fields, work, seed)

    def _outcome(self, folder: Path, course: Course) -> Outcome:
        model = load_model(str(folder / "model"), dtype="float32").to(PartialState().device)
        learned_twice = course.curriculum.twice_share > 0 and not has_encoder(model.config)
        outcome = Outcome(model.num_parameters(), _state_bytes(model), {}, {})
        for repeats in (1, 2) if learned_twice else (1,):
            answers = folder / f"repeats-{repeats}"
            outcome.real[repeats] = measure(answers, model, self.tokenizer, self.real, repeats)
            outcome.invented[repeats] = measure(answers, model, self.tokenizer, self.invented, repeats)
        return outcome


@torch.no_grad()
def _state_bytes(model: PreTrainedModel) -> int | None:
    if not isinstance(model.config, RecurrentConfig):
        return None
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    prefix = {"prefix_lengths": [1]} if has_encoder(model.config) else {}
    return model(token, use_cache=True, **prefix).cache.nbytes
