"""What `tools study` trains and measures: at the paper's scale, on one GPU, and on two CPU cores."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from read_twice.studies.tools.training_set import Sampling
from read_twice.support.checks import require_integer
from read_twice.support.example_models import example_model
from read_twice.tools.prompts import BRIEF, Prompting

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-h-350m"
NEMOTRON = "hf://datasets/nvidia/Nemotron-Agentic-v1/data/tool_calling.jsonl"


class Arm(NamedTuple):
    """One fine-tuned model. `source` is a folder or a hub id.

    With a `preset`, the source is a teacher to convert first.
    """

    name: str
    source: str
    scale: float = 1.0
    repeats: int = 1
    preset: str | None = None


@dataclass(frozen=True)
class Part:
    """Models that are fine-tuned and measured alike.

    `gated` is swept over `scales`, and with `reads_twice` one more copy does that. `training` holds fields of
    `TrainingArguments`, and all is repeated for each of `seeds`. Pools of `constrained_sizes` are measured again with
    the names constrained, and all sizes again at each of `betas`. A `style` holds for every model. Without one, a model
    has the style that it was tuned in, or else its own template's, or else `sampling`'s.
    """

    baselines: tuple[Arm, ...]
    sampling: Sampling
    training: dict[str, Any]
    pool_sizes: tuple[int, ...]
    constrained_sizes: tuple[int, ...]
    gated: str | None = None
    scales: tuple[float, ...] = ()
    reads_twice: bool = True
    seeds: int = 1
    lora: int | None = None
    betas: tuple[float, ...] = ()
    limit: int | None = None
    offset: int = 0
    batch_size: int = 8
    max_new_tokens: int = 256
    data: list[str] = field(default_factory=list)
    max_records: int | None = None
    style: str | None = None

    def __post_init__(self) -> None:
        require_integer("seeds", self.seeds)

    @property
    def arms(self) -> list[Arm]:
        """The first is the one that the others are compared with."""
        if self.gated is None:
            return list(self.baselines)
        scales = sorted({1.0, *self.scales}, key=lambda scale: (scale != 1, scale))
        swept = [Arm(f"gated-s{scale:g}", self.gated, scale) for scale in scales]
        twice = [Arm("gated-s1-twice", self.gated, repeats=2)] if self.reads_twice else []
        return [*swept, *twice, *self.baselines]


SCHEDULE = {"lr_scheduler_type": "linear", "warmup_steps": 0.05, "num_train_epochs": 1, "adam_beta2": 0.95}

RECIPES = {
    "paper": {
        "gates": Part(
            gated="state-spaces/mamba2-1.3b",
            scales=(0.01, 0.1, 0.3, 3.0, 10.0),
            baselines=(Arm("jrt", "hazyresearch/JRT-1B-50B"), Arm("transformer", "EleutherAI/pythia-1.4b")),
            data=[NEMOTRON],
            max_records=50_000,
            sampling=Sampling(Prompting(), order="best_first"),
            training=SCHEDULE
            | {"learning_rate": 5e-5, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 16}
            | {"bf16": True, "gradient_checkpointing": True},
            pool_sizes=(2, 4, 8, 16, 24, 32, 64, 128),
            constrained_sizes=(4, 24, 128),
            betas=(0.05, 10.0),
        )
    },
    "granite": {  # this has not been run
        "gates": Part(
            gated=GRANITE,
            scales=(0.1, 0.3, 3.0, 10.0),
            baselines=(),
            data=[NEMOTRON],
            max_records=10_000,
            sampling=Sampling(Prompting(), max_length=4096, order="best_first"),
            training=SCHEDULE
            | {"learning_rate": 5e-5, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 32}
            | {"bf16": True, "gradient_checkpointing": True},
            pool_sizes=(2, 4, 8, 16, 24, 32, 64),
            constrained_sizes=(4, 24),
            batch_size=4,
        )
    },
    "small": {
        "gates": Part(
            gated=example_model("gated-ssm"),
            scales=(0.1, 10.0),
            reads_twice=False,  # it never saw its tools twice
            seeds=3,
            baselines=(),
            sampling=Sampling(Prompting(BRIEF), 4, 1024, "best_first", single_calls=True, draws=2),
            training=SCHEDULE
            | {"learning_rate": 5e-4, "per_device_train_batch_size": 8, "train_sampling_strategy": "group_by_length"},
            pool_sizes=(1, 2, 4, 8),
            constrained_sizes=(),
            limit=200,
            batch_size=32,
            max_new_tokens=80,
        ),
        "lora": Part(
            baselines=(Arm("teacher", SMOLLM2), Arm("converted", SMOLLM2, preset="faithful")),
            lora=16,
            sampling=Sampling(Prompting(BRIEF), 4, 1024, "best_first", single_calls=True, renamed=0.5),
            training=SCHEDULE
            | {"learning_rate": 1e-3, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
            | {"max_steps": 100, "save_steps": 20},
            pool_sizes=(2, 4, 8),
            constrained_sizes=(4,),
            limit=150,
            offset=1,  # the questions at offset 0 were used to mend this recipe
            batch_size=15,
            max_new_tokens=80,
        ),
    },
}
