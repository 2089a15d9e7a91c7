"""What `train-examples` trains: models that are compared over seeds, and the three that the package ships."""

from dataclasses import dataclass, field, replace
from typing import Any

from read_twice.configuration.base import has_encoder
from read_twice.studies.records.call_lessons import CallCurriculum
from read_twice.studies.records.collator import HINT, MASKED
from read_twice.studies.records.lessons import Curriculum
from read_twice.studies.small_models import CONFIGS
from read_twice.support.checks import require


@dataclass(frozen=True)
class Course:
    """How one model is trained.

    Attributes:
        architecture: "jrt", which is Based without an encoder, "gated-ssm" or "transformer".
        shape: its config's fields.
        curriculum: of its records.
        second_loss: "hint", "masked" or None.
        hint_layer: the hint is read after this many layers.
        learning_rate: Muon's, at its peak.
    """

    architecture: str
    shape: dict[str, Any]
    curriculum: Curriculum = field(default_factory=Curriculum)
    second_loss: str | None = None
    hint_layer: int = 4
    learning_rate: float = 1e-2

    def __post_init__(self) -> None:
        require(self.second_loss in (HINT, MASKED, None), f"`second_loss` must be {HINT}, {MASKED} or null.")
        require(self.architecture in CONFIGS, f"`architecture` must be one of {', '.join(CONFIGS)}.")
        config = CONFIGS[self.architecture](**self.shape)
        require(
            self.architecture != "transformer" or self.second_loss is None,
            "A Transformer takes no second loss. Set `second_loss` to null.",
        )
        require(
            self.second_loss != MASKED or has_encoder(config),
            f"The masked loss needs an encoder. Set `second_loss` to {HINT} or null.",
        )
        require(
            self.second_loss != HINT or 0 < self.hint_layer < config.num_hidden_layers,
            f"`hint_layer` must be from 1 to {config.num_hidden_layers - 1}, so that some layers follow it.",
        )


@dataclass(frozen=True)
class Sequel:
    """Further training for the first seed of the compared model `start`, with any `calls` among its lessons."""

    start: str
    curriculum: Curriculum
    learning_rate: float
    calls: CallCurriculum | None = None


@dataclass(frozen=True)
class Recipe:
    """The first of `compared` is the baseline.

    Attributes:
        compared: each is trained once for every seed.
        shipped: by the names that `example_model` takes.
        seeds: how many.
        single_seeded: those of `compared` that get only the first.
        vocab_size: of the tokenizer that all share.
        questions: at most so many are asked about each kind of real record.
        field_counts: the lengths of the invented records that are asked about.
        questions_per_length: about those.
    """

    compared: dict[str, Course]
    shipped: dict[str, Sequel]
    seeds: int = 3
    single_seeded: tuple[str, ...] = ()
    vocab_size: int = 4096
    questions: int = 200
    field_counts: tuple[int, ...] = (4, 8, 16, 32, 64)
    questions_per_length: int = 60

    def __post_init__(self) -> None:
        counts = self.seeds, self.questions, self.questions_per_length, *self.field_counts
        require(min(counts) >= 1, "`seeds`, `questions`, `questions_per_length` and `field_counts` must be at least 1.")
        for name, sequel in self.shipped.items():
            require(sequel.start in self.compared, f"`shipped.{name}.start` must be one of {', '.join(self.compared)}.")
        require(set(self.single_seeded) <= set(self.compared), f"`single_seeded` takes {', '.join(self.compared)}.")

    def seeds_of(self, name: str) -> range:
        return range(1 if name in self.single_seeded else self.seeds)


# The recurrent shapes have states of 71 to 78 kB. All have 0.57 to 0.62 million parameters.
JRT = {
    "hidden_size": 96,
    "num_hidden_layers": 7,
    "layer_types": [
        "conv", "linear_attention", "sliding_attention", "conv", "linear_attention", "conv", "linear_attention"
    ],
    "num_attention_heads": 3,
    "feature_dim": 8,
    "sliding_window": 24,
    "conv_size": 96,
    "conv_kernel": 4,
    "intermediate_size": 0,
    "encoder_length": None,
    "use_official_mask": False,
}  # fmt: skip
BASED = JRT | {"use_encoder": False}
BASED_FOR_ONE_READING = BASED | {  # the best of the shapes tried: the window's bytes go to sharper linear attention
    "num_hidden_layers": 5,
    "layer_types": ["conv", "linear_attention", "conv", "linear_attention", "conv"],
    "feature_dim": 12,
    "conv_size": 160,
}
GATED_SSM = {
    "hidden_size": 96,
    "num_hidden_layers": 5,
    "expand": 1,
    "head_dim": 32,
    "state_size": 32,
    "time_step_min": 0.1,
    "time_step_max": 1.0,
    "gate_offset": -5.0,
}
TRANSFORMER = {
    "hidden_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 3,
    "intermediate_size": 64,
    "attention_bias": True,
    "max_position_embeddings": 8192,
}

READS_ONCE = Curriculum(twice_until=0.0, twice_share=0.0)
FULL_GROWN = Curriculum(asks_all_until=0.0, varying=(0.0, 0.0), growing=(0.0, 0.0), most_fields=20, twice_until=0.0)

RECIPE = Recipe(
    compared={
        "based-once": Course("jrt", BASED_FOR_ONE_READING, READS_ONCE),
        "based": Course("jrt", BASED, second_loss=HINT),
        "gated-ssm": Course("gated-ssm", GATED_SSM, second_loss=HINT, hint_layer=3),
        "jrt-plain": Course("jrt", JRT),
        "jrt-masked": Course("jrt", JRT, second_loss=MASKED),
        "jrt-hint": Course("jrt", JRT, second_loss=HINT),
        "transformer": Course("transformer", TRANSFORMER, READS_ONCE),
    },
    single_seeded=("transformer",),  # its padded batches cost twice as much
    shipped={
        "jrt": Sequel("jrt-hint", replace(FULL_GROWN, steps=4000, tokens_per_step=2048), 3e-3),
        "based": Sequel("based", replace(FULL_GROWN, steps=4000, tokens_per_step=2048), 6e-3),
        "gated-ssm": Sequel(
            "gated-ssm", replace(FULL_GROWN, steps=12000, tokens_per_step=2048), 6e-3, CallCurriculum()
        ),
    },
)
