"""Recognises a checkpoint's format, and turns a foreign one into arguments for `from_pretrained`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel

from read_twice.configuration.base import RecurrentConfig
from read_twice.conversion import families, mamba2, official_jrt
from read_twice.conversion.mapping import Translation, clean_names, translate_tensors
from read_twice.conversion.migrate import upgrade_config
from read_twice.conversion.source import HUB_OPTIONS, Source
from read_twice.modeling_gated_ssm.model import GatedSSMForCausalLM
from read_twice.modeling_gated_ssm.scaling import find_gates, guard_of
from read_twice.modeling_jrt.model import JRTForCausalLM
from read_twice.runtime.backbone import RecurrentBackbone
from read_twice.runtime.pretrained import adapted_layers
from read_twice.support.checks import require

MODELS: dict[str, Any] = {"jrt": JRTForCausalLM, "gated_ssm": GatedSSMForCausalLM}
FORMATS: dict[str, list[Any]] = {"jrt": [official_jrt], "gated_ssm": [mamba2, families]}
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "tokenizer.model")
WITHOUT_CONVERTING = (
    "Any causal model can select as it is: give --slots N to `ask` or `serve`, or `slots=N` to `Reader`."
)


def _reader_of(model_type: str, fields: dict[str, Any]) -> Any:
    """The module that reads this foreign config for one of our models, or None."""
    return next((reader for reader in FORMATS[model_type] if reader.recognises(fields)), None)


def model_type_of(fields: dict[str, Any]) -> str | None:
    """Which of our models loads a checkpoint with this config, if either does."""
    matches = (name for name in MODELS if fields.get("model_type") == name or _reader_of(name, fields))
    return next(matches, None)


def unsupported(name: str, fields: dict[str, Any]) -> ValueError:
    architecture = fields.get("model_type", "unknown")
    if (obstacle := families.obstacle(fields)) is not None:
        return ValueError(
            f"{name} is a {architecture} that our classes do not load, because {obstacle}. Load it with transformers' "
            "`AutoModelForCausalLM`. The gate tools, `Reader`, `Toolbox`, `serve` and `sft` take it as it is."
        )
    return ValueError(
        f"{name} has the architecture {architecture}. Our classes load their own checkpoints, official JRT and Based, "
        f"Mamba-2, {families.TITLES}. " + WITHOUT_CONVERTING
    )


class OfficialActivation(nn.Module):
    """Official JRT and Based configs claim to be GPT-2 with this activation, which is where the Auto classes fail."""

    def __init__(self) -> None:
        raise KeyError(
            "transformers has no activation 'swiglu'. If this is an official JRT or Based, whose config says gpt2, "
            "load it with `read_twice.JRTForCausalLM.from_pretrained`, or run `read-twice convert` on it first."
        )


def has_tokenizer(source: Source) -> bool:
    return any(source.find(filename) for filename in TOKENIZER_FILES)


def translate_config(model_type: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a foreign config.json as ours, and an earlier release's as today's."""
    reader = None if fields.get("model_type") == model_type else _reader_of(model_type, fields)
    return upgrade_config(fields) if reader is None else reader.translate(fields).config.to_dict()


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
        raise unsupported(name, fields)
    require(model_type == config_class.model_type, f"Load {name} with {MODELS[model_type].__name__}.from_pretrained.")
    if fields.get("model_type") == model_type:
        return None

    reader = _reader_of(model_type, fields)
    translation = reader.translate(fields)
    options = {key: value for key, value in options.items() if key not in HUB_OPTIONS}
    config = _with_overrides(translation.config, options)
    tensors = _our_tensors(
        reader.prepare(fields, config, clean_names(source.read_tensors())), translation, config, name
    )
    # A hybrid's loss is over all its rows, as in transformers.
    if config.unpadded_vocab_size is None and reader is not families and has_tokenizer(source):
        tokens = len(AutoTokenizer.from_pretrained(name, **source.options))
        config.unpadded_vocab_size = tokens if tokens < config.vocab_size else None
    if options.get("generation_config") is None:
        options["generation_config"] = _generation_config(source, translation)
    return options | {"config": config, "state_dict": tensors}


def _our_tensors(
    tensors: dict[str, Tensor], translation: Translation, config: RecurrentConfig, source: str
) -> dict[str, Tensor]:
    with torch.device("meta"):
        plain = MODELS[config.model_type](config.without_seams())
    shapes = {name: tensor.shape for name, tensor in plain.state_dict().items()}
    name_of = translation.name_of
    names: Any = translation.names if name_of is None else {name_of(name): (name,) for name in shapes}
    return translate_tensors(tensors, names, shapes, config.tie_word_embeddings, source)


def guard_published_base(model: PreTrainedModel) -> None:
    """Called on a model that was read from foreign files. A hybrid's adapter must suit transformers' class too."""
    if getattr(model.config, "family", None) is not None:
        guard_of(find_gates(model))


def use_fast_kernels(model: nn.Module) -> Any:
    """Returns a `GatedSSMForCausalLM` with the weights of one of transformers' own, as `from_pretrained` would load it.

    The two share all but the gates, so training either changes both. Use the result in place of the model.

    Args:
        model: transformers' language model of Mamba-2, Qwen3.5, Granite 4.0-H, Nemotron-H, Falcon-H1 or Bamba, without
            experts or adapters, on one device. One of ours is returned as it is.
    """
    if any(isinstance(module, RecurrentBackbone) for module in model.modules()):
        return model
    require(not adapted_layers(model), "Call `use_fast_kernels` before adding an adapter. The same adapter fits it.")
    is_language_model = isinstance(model, PreTrainedModel) and model.get_output_embeddings() is not None
    stock: Any = model
    fields = stock.config.to_dict() if is_language_model else {}
    if not is_language_model or (reader := _reader_of("gated_ssm", fields)) is None:
        raise unsupported(f"This {type(model).__name__}", fields)
    devices = {weight.device for weight in model.parameters()}
    require(
        len(devices) == 1 and stock.device.type != "meta",
        "The model is offloaded or split. Load it with `GatedSSMForCausalLM.from_pretrained` and a `device_map`.",
    )
    translation = reader.translate(fields)
    config = translation.config
    tensors = reader.prepare(fields, config, clean_names(model.state_dict()))
    tensors = _our_tensors(tensors, translation, config, type(model).__name__)
    gates = {name for name in tensors if ".gate_bias." in name or name.endswith(".D")}
    tensors |= {name: tensors[name].to(torch.float32, copy=True) for name in gates}

    with torch.device("meta"):
        ours = GatedSSMForCausalLM(config)
    ours.load_state_dict(tensors, strict=not config.tie_word_embeddings, assign=True)
    ours.tie_weights()
    frozen = {weight.data_ptr() for weight in model.parameters() if not weight.requires_grad}
    trains_gates = find_gates(model).holders()[0][0].A_log.requires_grad
    for name, weight in ours.named_parameters():
        weight.requires_grad_(trains_gates if name in gates else weight.data_ptr() not in frozen)
    ours.generation_config = copy.deepcopy(stock.generation_config)
    ours.name_or_path = ours.config.name_or_path = ours.model.name_or_path = stock.name_or_path
    if (earlier := getattr(find_gates(model).backbone, "scale_guard", None)) is not None:
        ours.model.stored_scales = earlier.stored_scales
    guard_published_base(ours)
    return ours.train(model.training)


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
