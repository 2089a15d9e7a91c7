"""Runs one part of a recipe: prepares each model, fine-tunes it, measures it, and reports them together."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import PartialState
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from read_twice.configuration.base import slots_of
from read_twice.conversion.convert import convert
from read_twice.conversion.loading import is_adapter, load_model, load_tokenizer
from read_twice.modeling_gated_ssm.scaling import SUPPORTED, has_gates, scale_decay
from read_twice.runtime.fingerprint import fingerprint
from read_twice.studies.runner import digest, processes
from read_twice.studies.tools.bfcl import CATEGORIES, Entry, Tool, contents, read_entries
from read_twice.studies.tools.comparison import write_comparison
from read_twice.studies.tools.conversations import Turn, usable_turns
from read_twice.studies.tools.evaluation import Evaluation, Serving
from read_twice.studies.tools.overlap import Overlap
from read_twice.studies.tools.pools import Retrieval
from read_twice.studies.tools.recipes import Arm, Part
from read_twice.studies.tools.report import Results, write_report
from read_twice.studies.tools.seeds import write_seed_report
from read_twice.studies.tools.training_set import Sampling, TrainingData
from read_twice.studies.trainings import Trainings
from read_twice.support.checks import require
from read_twice.text.records import Sources
from read_twice.tools.own_template import own_template
from read_twice.tools.prompts import TEMPLATE, Prompting, record_style, recorded_style, usual_style
from read_twice.training.adapting import with_lora_on_projections
from read_twice.training.callbacks import MemoryLengthCallback
from read_twice.training.fine_tuning import answer_collator
from read_twice.training.run import train

VERSION = 1  # of the folder
CATEGORY = "simple_python"
ROOMY_EXAMPLE, ROOMY_ANSWER = 4096, 256  # tokens, at least, for a wordier style than a recipe was measured out for


class Measured(NamedTuple):
    """One seed's results in free decoding and as served, and their report."""

    free: Results
    served: Results
    report: str


@dataclass
class Study:
    """With `serving`, each model is measured that way too. The first seed's work is in `folder` itself."""

    folder: Path
    part: Part
    entries: Sequence[Entry]
    overlap: Overlap
    turns: Sequence[Turn]
    listed: Sequence[Tool]
    trainings: Trainings
    serving: Serving | None = None

    @cached_property
    def data(self) -> TrainingData:
        return TrainingData(self.turns, self.listed, self.overlap)

    @cached_property
    def data_digest(self) -> str:
        said = [(turn.request, turn.asked, turn.tools, turn.calls) for turn in self.turns]  # `messages` repeat these
        return digest([said, self.listed, contents(self.entries)])

    def run(self, only: Collection[str] | None = None) -> str:
        """Returns the report. With `only`, the named arms are prepared for a later run, and nothing is reported."""
        self.trainings.claim(self.folder, {"study": "tools"}, VERSION)
        is_reporting = only is None and PartialState().is_main_process
        arms = [arm for arm in self.part.arms if only is None or arm.name in only]
        seeds = [self._run_seed(seed, arms, is_reporting) for seed in range(self.part.seeds)]
        if len(seeds) == 1 or not is_reporting:
            return seeds[0].report
        decodings = {"Free decoding": [seed.free for seed in seeds]}
        if self.serving is not None:
            decodings["With --grammar or --select"] = [seed.served for seed in seeds]
        return write_seed_report(self.folder, decodings)

    def _run_seed(self, seed: int, arms: Sequence[Arm], is_reporting: bool) -> Measured:
        folder = self.folder / f"seed-{seed}" if seed else self.folder
        by_beta: dict[float | None, Results] = {beta: {} for beta in (None, *self.part.betas)}
        constrained = Results()
        served = Results()
        styles = {}
        for arm in arms:
            model, tokenizer, prompting = self._tuned(arm, folder / arm.name, seed)
            measure = partial(self._measure, folder / arm.name, model, tokenizer, prompting)
            styles[arm.name] = prompting.style
            if self.serving is not None:
                served[arm.name] = measure(self.part.pool_sizes, serving=self.serving)
            for beta, results in by_beta.items():
                results[arm.name] = measure(self.part.pool_sizes, beta)
            if self.part.constrained_sizes:
                constrained[arm.name] = measure(self.part.constrained_sizes, constrained=True)
            del model, measure  # before the next one is loaded
        free = by_beta[None]
        if not is_reporting:
            return Measured(free, served, "")
        for beta in self.part.betas:
            write_report(folder, by_beta[beta], True, f"report-beta-{beta:g}")
        report = write_comparison(folder, free, constrained, self.entries, self.data.tools.keys(), styles, served)
        return Measured(free, served, report)

    def _base(self, arm: Arm) -> str:
        """The checkpoint that the arm starts from."""
        if arm.preset is not None:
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

    def _sampling(self, arm: Arm, tokenizer: PreTrainedTokenizerBase) -> Sampling:
        sampling = self.part.sampling
        usual = recorded_style(self.folder / arm.name) or usual_style(tokenizer, ours=sampling.prompting.style)
        style = self.part.style or usual.style
        if style == TEMPLATE:
            own_template(tokenizer)  # refuses a tokenizer without one before the folder is tied to this style
        length = sampling.max_length if style == sampling.prompting.style else max(sampling.max_length, ROOMY_EXAMPLE)
        return replace(sampling, prompting=Prompting(style, arm.repeats), max_length=length * arm.repeats)

    def _tuned(self, arm: Arm, folder: Path, seed: int) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, Prompting]:
        """Fine-tunes the arm in `folder` if that is not done. `seed` is added to Trainer's."""
        base = self._base(arm)
        part = self.part
        model = load_model(base, dtype="float32").requires_grad_(True)
        tokenizer, is_gated = load_tokenizer(base, model.config), has_gates(model)
        require(
            is_gated or arm.source != part.gated,
            f"{arm.source} has no decay to scale, which takes {SUPPORTED}. Give it as a --baseline.",
        )
        sampling = self._sampling(arm, tokenizer)
        settings = {"base": fingerprint(model), "scale": arm.scale, "lora": part.lora, "data": self.data_digest}
        settings |= asdict(sampling) | {"training": part.training, "flags": self.trainings.flags}
        self.trainings.claim(folder, settings, VERSION)
        record_style(tokenizer, sampling.prompting)

        def fine_tune(training: TrainingArguments, checkpoint: str | None) -> None:
            if arm.scale != 1:
                scale_decay(model, arm.scale)
            examples, dropped = self.data.examples(tokenizer, sampling, training.seed, slots_of(model.config))
            if training.should_log:
                print(f"Fine-tuning {arm.name}.\n{dropped}", end="")
            parts = {
                "processing_class": tokenizer,
                "data_collator": answer_collator(model, tokenizer, has_adapter=bool(part.lora)),
            }
            adapted = with_lora_on_projections(model, part.lora)
            callbacks = [MemoryLengthCallback()] * is_gated
            train(training, checkpoint, callbacks, model=adapted, train_dataset=examples, **parts)

        self.trainings.train_once(folder / "model", part.training, fine_tune, seed)
        # Read back, so that a resumed study measures the same weights as an unbroken one.
        device = PartialState().device
        dtype = "bfloat16" if part.training.get("bf16") and device.type != "cpu" else "float32"
        tuned = load_model(str(folder / "model"), dtype=dtype)
        return tuned.to(device), tokenizer, sampling.prompting

    def _measure(
        self,
        folder: Path,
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
        return evaluation.run(folder / name, model, tokenizer, *asked)[CATEGORY]


def read_splits(bfcl_folder: str | None) -> dict[str, list[Entry]]:
    """Returns all of BFCL's categories, since no training data may overlap any of them."""
    return {category: read_entries(category, bfcl_folder) for category in CATEGORIES}


def run_parts(
    folder: Path,
    parts: Mapping[str, Part],
    splits: Mapping[str, Sequence[Entry]],
    encoding: str,
    trainings: Trainings,
    only: Collection[str] | None = None,
    serving: Serving | None = None,
) -> None:
    """Reads the data, runs each part as a `Study` in a subfolder of its name, and prints its report."""
    state = processes()
    overlap = Overlap([entry for entries in splits.values() for entry in entries])
    for name, part in parts.items():
        turns, listed = usable_turns(Sources(part.data, encoding), part.max_records, state.is_main_process)
        report = Study(folder / name, part, splits[CATEGORY], overlap, turns, listed, trainings, serving).run(only)
        if state.is_main_process:
            print(f"\n{report}\nWrote {folder / name}")
