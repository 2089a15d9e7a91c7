"""Runs one part of a recipe: prepares each model, fine-tunes it, measures it, and reports them together."""

import re
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from random import Random
from typing import Any

from accelerate import PartialState
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments, set_seed

from read_twice.chat.calls import write_calls
from read_twice.chat.own_template import own_template
from read_twice.configuration.base import slots_of
from read_twice.conversion.adapters import is_adapter
from read_twice.conversion.convert import convert
from read_twice.conversion.loading import load_model, load_tokenizer
from read_twice.data.records import Sources
from read_twice.gates.finder import SUPPORTED, has_gates
from read_twice.gates.scaling import scale_decay
from read_twice.prompting.tool_prompts import TEMPLATE, Prompting, describe, record_style
from read_twice.state.fingerprint import fingerprint
from read_twice.studies.runner import digest, processes
from read_twice.studies.tools.bfcl import CATEGORIES, Entry, Tool, contents, read_entries
from read_twice.studies.tools.comparison import write_comparison
from read_twice.studies.tools.conversations import Turn, usable_turns
from read_twice.studies.tools.evaluation import Evaluation, Serving
from read_twice.studies.tools.overlap import Overlap
from read_twice.studies.tools.pools import Retrieval
from read_twice.studies.tools.recipes import Arm, Part
from read_twice.studies.tools.report import Results, write_report
from read_twice.studies.tools.styles import default_style, recorded_style
from read_twice.studies.tools.training_set import Sampling, TrainingData, new_name
from read_twice.support.checks import require
from read_twice.support.settings import claim
from read_twice.training.adapting import with_lora_on_projections
from read_twice.training.callbacks import MemoryLengthCallback
from read_twice.training.checkpoints import is_whole, last_whole_checkpoint
from read_twice.training.corpus import texts
from read_twice.training.fine_tuning import answer_collator
from read_twice.training.provenance import decisive_flags
from read_twice.training.run import train

VERSION = 1  # of the folder
CATEGORY = "simple_python"
ROOMY_EXAMPLE, ROOMY_ANSWER = 4096, 256  # tokens, at least, for a wordier style than a recipe was measured out for


@dataclass
class Study:
    """`arguments` makes a run's `TrainingArguments` from its folder and fields, and `flags` names what it changes.

    With `serving`, each model is measured that way too.
    """

    folder: Path
    part: Part
    entries: Sequence[Entry]
    overlap: Overlap
    turns: Sequence[Turn]
    listed: Sequence[Tool]
    text: Sequence[str]
    arguments: Callable[..., TrainingArguments]
    flags: Sequence[str]
    serving: Serving | None = None

    @cached_property
    def data(self) -> TrainingData:
        return TrainingData(self.turns, self.listed, self.overlap)

    @cached_property
    def data_digest(self) -> str:
        said = [(turn.request, turn.asked, turn.tools, turn.calls) for turn in self.turns]  # `messages` repeat these
        return digest([said, self.listed, contents(self.entries)])

    def run(self, only: Collection[str] | None = None) -> str:
        """The report. With `only`, the named arms are prepared for a later run, and nothing is reported."""
        self._claim(self.folder, {"study": "tools"})
        results: dict[float | None, Results] = {}
        constrained, served, styles = Results(), Results(), {}
        for arm in self.part.arms:
            if only is None or arm.name in only:
                model, tokenizer, prompting = self._tuned(arm)
                measure, styles[arm.name] = partial(self._measure, arm, model, tokenizer, prompting), prompting.style
                if self.serving is not None:
                    served[arm.name] = measure(self.part.pool_sizes, serving=self.serving)
                for beta in (None, *self.part.betas):
                    results.setdefault(beta, {})[arm.name] = measure(self.part.pool_sizes, beta)
                constrained[arm.name] = measure(self.part.constrained_sizes, constrained=True)
                del model, measure  # before the next one is loaded
        if only is not None or not PartialState().is_main_process:
            return ""
        for beta in self.part.betas:
            write_report(self.folder, results[beta], True, f"report-beta-{beta:g}")
        return write_comparison(
            self.folder, results[None], constrained, self.entries, self.data.tools.keys(), styles, served
        )

    def _claim(self, folder: Path, settings: dict[str, Any]) -> None:
        with PartialState().main_process_first():
            claim(folder, settings, VERSION, compared_as={"flags": decisive_flags})

    def _train_once(self, folder: Path, fields: dict[str, Any], work: Callable[..., None]) -> None:
        """`work` takes the arguments and a checkpoint to resume from."""
        is_done = is_whole(folder)
        PartialState().wait_for_everyone()
        if not is_done:
            training = self.arguments(folder, **{"save_steps": 100, "save_total_limit": 2} | fields)
            set_seed(training.seed)
            work(training, last_whole_checkpoint(folder))
            for checkpoint in folder.glob("checkpoint-*") if training.should_save else ():
                shutil.rmtree(checkpoint)
            PartialState().wait_for_everyone()

    def _lines(self) -> list[list[str]]:
        """Sentences, tools under new names, and requests with their calls. None overlaps the evaluation."""
        require(self.text, "Pretraining needs plain text; name some with --text.")
        sentences = [s for text in self.text for s in re.split(r"(?<=[.!?])\s+|\n", text) if len(s) > 40]
        rng, turns = Random(0), self.data.turns
        tools = [tool | {"name": new_name(tool, rng, self.overlap)} for tool in [*self.data.distractors] * 4]
        said = [turn.asked[-1] for turn in turns] + [write_calls([call]) for turn in turns for call in turn.calls]
        return [sentences, [describe(tool, self.part.sampling.prompting.style) for tool in tools], said]

    def _base(self, arm: Arm) -> str:
        """The checkpoint that the arm starts from."""
        recipe = self.part.pretraining
        if recipe is not None and arm.source in recipe.shapes:
            folder, shape = self.folder / "pretrained" / arm.source, {"shapes": recipe.shapes[arm.source]}
            inputs = {"data": self.data_digest, "text": digest(self.text), "flags": self.flags}
            self._claim(folder, asdict(recipe) | shape | inputs)
            self._train_once(folder, recipe.training, lambda *run: recipe.run(arm.source, self._lines(), *run))
        elif arm.preset is not None:
            folder = self.folder / "hybrids" / arm.name
            with PartialState().main_process_first():
                if not folder.exists():
                    convert(arm.source, folder, preset=arm.preset)
        elif self.part.lora and is_adapter(arm.source):  # a new adapter must name a whole checkpoint as its base
            folder = self.folder / "merged" / digest(fingerprint(load_model(arm.source, dtype="float32")))
            with PartialState().main_process_first():
                if not folder.exists():
                    convert(arm.source, folder)
        else:
            return arm.source
        return str(folder.resolve())

    def _sampling(self, arm: Arm, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Sampling:
        sampling, style = self.part.sampling, self.part.style or recorded_style(self.folder / arm.name)
        style = style or default_style(model, tokenizer, arm.source, otherwise=sampling.prompting.style)
        if style == TEMPLATE:
            own_template(tokenizer)  # refuses a tokenizer without one before the folder is tied to this style
        length = sampling.max_length if style == sampling.prompting.style else max(sampling.max_length, ROOMY_EXAMPLE)
        return replace(sampling, prompting=Prompting(style, arm.repeats), max_length=length * arm.repeats)

    def _tuned(self, arm: Arm) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, Prompting]:
        base, folder, part = self._base(arm), self.folder / arm.name, self.part
        model = load_model(base, dtype="float32").requires_grad_(True)
        tokenizer, is_gated = load_tokenizer(base, model.config), has_gates(model)
        require(
            is_gated or arm.source != part.gated,
            f"{arm.source} has no decay to scale, which takes {SUPPORTED}. Give it as a --baseline.",
        )
        sampling = self._sampling(arm, model, tokenizer)
        settings = {"base": fingerprint(model), "scale": arm.scale, "lora": part.lora, "data": self.data_digest}
        self._claim(folder, settings | asdict(sampling) | {"training": part.training, "flags": self.flags})

        def fine_tune(training: TrainingArguments, checkpoint: str | None) -> None:
            if arm.scale != 1:
                scale_decay(model, arm.scale)
            examples, dropped = self.data.examples(tokenizer, sampling, training.seed, slots_of(model.config))
            record_style(tokenizer, sampling.prompting)
            if training.should_log:
                print(f"Fine-tuning {arm.name}.\n{dropped}", end="")
            parts = {
                "processing_class": tokenizer,
                "data_collator": answer_collator(model, tokenizer, has_adapter=bool(part.lora)),
            }
            adapted = with_lora_on_projections(model, part.lora)
            callbacks = [MemoryLengthCallback()] * is_gated
            train(training, checkpoint, callbacks, model=adapted, train_dataset=examples, **parts)

        self._train_once(folder / "model", part.training, fine_tune)
        # Read back, so that a resumed study measures the same weights as an unbroken one.
        device = PartialState().device
        dtype = "bfloat16" if part.training.get("bf16") and device.type != "cpu" else "float32"
        tuned = load_model(str(folder / "model"), dtype=dtype)
        return tuned.to(device), tokenizer, sampling.prompting

    def _measure(
        self,
        arm: Arm,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        prompting: Prompting,
        sizes: Sequence[int],
        beta: float | None = None,
        constrained: bool = False,
        serving: Serving | None = None,
    ) -> dict[int, list[dict[str, Any]]]:
        part, name = self.part, "constrained" if constrained else "free" if beta is None else f"beta-{beta:g}"
        name = name if serving is None else "-".join(["selected"] * serving.select + ["grammar"] * serving.grammar)
        longest = max(part.max_new_tokens, ROOMY_ANSWER) if prompting.style == TEMPLATE else part.max_new_tokens
        evaluation = Evaluation(Retrieval(beta=beta), prompting, constrained, longest, serving)
        asked = {CATEGORY: self.entries}, sizes, part.limit, part.batch_size, part.offset
        return evaluation.run(self.folder / arm.name / name, model, tokenizer, *asked)[CATEGORY]


def run_parts(
    folder: Path,
    parts: Mapping[str, Part],
    *,
    bfcl_folder: str | None,
    text_sources: Sequence[str],
    encoding: str,
    arguments: Callable[..., TrainingArguments],
    flags: Sequence[str],
    only: Collection[str] | None = None,
    serving: Serving | None = None,
) -> None:
    """Reads the data, runs each part as a `Study` in a subfolder of its name, and prints its report."""
    state = processes()
    splits = {category: read_entries(category, bfcl_folder) for category in CATEGORIES}
    overlap = Overlap([entry for entries in splits.values() for entry in entries])
    text = list(texts(Sources(text_sources, encoding).records(["text"]), "text"))
    for name, part in parts.items():
        turns, listed = usable_turns(Sources(part.data, encoding), part.max_records, state.is_main_process)
        study = Study(folder / name, part, splits[CATEGORY], overlap, turns, listed, text, arguments, flags, serving)
        report = study.run(only)
        if state.is_main_process:
            print(f"\n{report}\nWrote {folder / name}")
