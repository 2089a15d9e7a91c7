"""Recognises a checkpoint's format, and turns a foreign one into arguments for `from_pretrained`."""

import copy
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from read_twice.configuration.base import RecurrentConfig
from read_twice.conversion import mamba2, official_jrt
from read_twice.conversion.mapping import Translation, clean_names, translate_tensors
from read_twice.conversion.migrate import upgrade_config
from read_twice.conversion.source import HUB_OPTIONS, Source
from read_twice.modeling_gated_ssm.model import GatedSSMForCausalLM
from read_twice.modeling_jrt.model import JRTForCausalLM
from read_twice.support.checks import require

MODELS: dict[str, Any] = {"jrt": JRTForCausalLM, "gated_ssm": GatedSSMForCausalLM}
FORMATS: dict[str, Any] = {"jrt": official_jrt, "gated_ssm": mamba2}
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "tokenizer.model")
WITHOUT_CONVERTING = (
    "Any causal model can select as it is: give --slots N to `ask` or `serve`, or `slots=N` to `Reader`."
)


def model_type_of(fields: dict[str, Any]) -> str | None:
    """Which of our models loads a checkpoint with this config, if either does."""
    matches = (name for name in MODELS if fields.get("model_type") == name or FORMATS[name].recognises(fields))
    return next(matches, None)


def unsupported(source: Source, fields: dict[str, Any]) -> ValueError:
    return ValueError(
        f"{source.name} holds a {fields.get('model_type', 'model of an unknown')} architecture. read-twice reads its "
        "own checkpoints, official JRT and Based, and Mamba-2 in the state-spaces or transformers format. "
        + WITHOUT_CONVERTING
    )


def has_tokenizer(source: Source) -> bool:
    return any(source.find(filename) for filename in TOKENIZER_FILES)


def translate_config(model_type: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a foreign config.json as ours, and an earlier release's as today's."""
    is_foreign = fields.get("model_type") != model_type and FORMATS[model_type].recognises(fields)
    return FORMATS[model_type].translate(fields).config.to_dict() if is_foreign else upgrade_config(fields)


def read_foreign(config_class: type[RecurrentConfig], name: str, options: dict[str, Any]) -> dict[str, Any] | None:
    """The `ForeignReader` behind `from_pretrained`."""
    source = Source(name, options)
    fields = source.read_json("config.json")
    if fields is None:  # an adapter, or weights whose config the caller passes
        require(
            options.get("config") is not None or source.find("adapter_config.json"),
            f"{name} has no config.json; give the folder or hub id of a checkpoint.",
        )
        return None
    if (model_type := model_type_of(fields)) is None:
        raise unsupported(source, fields)
    require(model_type == config_class.model_type, f"Load {name} with {MODELS[model_type].__name__}.from_pretrained.")
    if fields.get("model_type") == model_type:
        return None

    reader = FORMATS[model_type]
    translation = reader.translate(fields)
    options = {key: value for key, value in options.items() if key not in HUB_OPTIONS}
    config = _with_overrides(translation.config, options)
    tensors = reader.prepare(fields, config, clean_names(source.read_tensors()))
    with torch.device("meta"):
        shapes = {key: tensor.shape for key, tensor in MODELS[model_type](config).state_dict().items()}
    tensors = translate_tensors(tensors, translation.names, shapes, config.tie_word_embeddings, name)
    if config.unpadded_vocab_size is None and has_tokenizer(source):
        tokens = len(AutoTokenizer.from_pretrained(name, **source.options))
        config.unpadded_vocab_size = tokens if tokens < config.vocab_size else None
    if options.get("generation_config") is None:
        options["generation_config"] = _generation_config(source, translation)
    return options | {"config": config, "state_dict": tensors}


def _with_overrides(config: RecurrentConfig, options: dict[str, Any]) -> Any:
    """Moves the options that name config fields into the config, as transformers does."""
    if (given := options.get("config")) is not None:
        config = copy.deepcopy(given) if isinstance(given, RecurrentConfig) else type(config).from_pretrained(given)
    for key in [key for key in options if key != "dtype" and (key == "num_labels" or key in config.to_dict())]:
        setattr(config, key, options.pop(key))
    config.check()
    return config


def _generation_config(source: Source, translation: Translation) -> GenerationConfig:
    saved = source.read_json("generation_config.json")
    generation = GenerationConfig.from_dict(saved) if saved else GenerationConfig.from_model_config(translation.config)
    generation._from_model_config = False  # or transformers would drop our options from it
    for name, value in translation.generation.items():
        setattr(generation, name, getattr(generation, name, value))
    return generation
