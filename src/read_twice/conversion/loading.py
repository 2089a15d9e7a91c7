"""Loads whatever a user names: a checkpoint of ours, a foreign one, any other causal model, or an adapter."""

import re
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel

from read_twice.configuration.base import RecurrentConfig
from read_twice.conversion.foreign import MODELS, has_tokenizer, model_type_of, unsupported
from read_twice.conversion.migrate import settings_moved_to_base
from read_twice.conversion.source import WEIGHT_FILES, Source
from read_twice.modeling_gated_ssm.scaling import GATES_FILE, find_gates, load_gates
from read_twice.runtime.plan import repeats_and_strategy
from read_twice.runtime.quantization import QuantizedLinear
from read_twice.support.checks import require

CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
WRAPPED = "model.language_model."  # the text model, inside one that also reads images
LORA_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_(embedding_A|A\.weight)")
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


def is_adapter(name: str, options: dict[str, Any] | None = None) -> bool:
    return _holds_adapter(Source(name, options))


def _holds_adapter(source: Source) -> bool:
    """Some trainers leave the base's config.json beside an adapter, so only weights make a whole checkpoint."""
    weights = (source.find(f"{filename}{ending}") for filename in WEIGHT_FILES for ending in (".index.json", ""))
    return source.find(CONFIG) is not None and not any(weights)


def lineage(name: str, options: dict[str, Any] | None = None) -> list[Source]:
    """What was named and, while that is an adapter, its base. The last is a whole checkpoint."""
    sources = [Source(name, options)]
    while _holds_adapter(sources[-1]):
        base = _base_of(sources[-1])
        is_circular = any(Path(base.name).resolve() == Path(source.name).resolve() for source in sources)
        require(not is_circular, f"{base.name} is its own base. Correct `base_model_name_or_path` in its {CONFIG}.")
        sources.append(base)
    return sources


def _base_of(adapter: Source) -> Source:
    """A relative path was written from where training ran, which is most often the folder that holds the adapter."""
    fields = adapter.read_json(CONFIG) or {}
    cure = f"Set `base_model_name_or_path` in its {CONFIG}"
    name = fields.get("base_model_name_or_path")
    require(name and isinstance(name, str), f"The adapter {adapter.name} names no base. {cure}.")
    options = {key: value for key, value in adapter.options.items() if key not in ("revision", "subfolder")}
    options |= {"revision": fields["revision"]} if fields.get("revision") else {}
    beside = [str(Path(adapter.name).resolve().parent / str(name))] if Path(adapter.name).is_dir() else []
    for place in (str(name), *beside):
        with suppress(OSError, ValueError):
            base = Source(place, options)
            if base.find("config.json") or base.find(CONFIG):
                return base
    raise FileNotFoundError(
        f"The adapter {adapter.name} needs its base, {name}, which is neither a checkpoint's folder nor to be had "
        f"from the Hub. {cure} to where it is now."
    )


def with_adapters(model: PreTrainedModel, adapters: Sequence[Source], keep_first: bool = False) -> Any:
    """Merges the adapters of a `lineage` into its whole model. With `keep_first`, the first stays on, and trains."""
    for adapter in reversed(adapters):
        is_kept = keep_first and adapter is adapters[0]
        if not is_kept and isinstance(model.get_output_embeddings(), QuantizedLinear):
            model.dequantize()  # integers cannot hold the update
        adapted = _attached(model, adapter, is_kept)
        model = adapted if is_kept else _merged(adapted, adapter)
        if (gates_file := adapter.find(GATES_FILE)) is not None:
            load_gates(find_gates(model), gates_file)
    return model


def _mergeable_config(adapter: Source) -> Any:
    try:
        config = PeftConfig.from_pretrained(adapter.name, **adapter.options)
    except (KeyError, TypeError) as error:
        raise ValueError(f"PEFT cannot read {CONFIG} of {adapter.name} ({error}). Upgrade peft, or mend it.") from None
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise _cannot_merge(adapter, f"{config.peft_type.value} adds to the input, not to the weights")
    require(
        config.task_type in (None, "CAUSAL_LM"),
        f"{adapter.name} is an adapter for {config.task_type}, not for a language model. Load it in Python, with "
        "`PeftModel.from_pretrained` on a model with that head.",
    )
    if not any(map(adapter.find, ADAPTER_WEIGHTS)):
        raise FileNotFoundError(f"{adapter.name} has no {ADAPTER_WEIGHTS[0]}. Copy or download it again.")
    return config


def _cannot_merge(adapter: Source, reason: str) -> ValueError:
    return ValueError(
        f"The adapter {adapter.name} cannot be merged ({reason}), so the commands cannot use it. Load it in Python, "
        "with `PeftModel.from_pretrained`."
    )


def _attached(model: PreTrainedModel, adapter: Source, is_trainable: bool) -> PeftModel:
    config = _mergeable_config(adapter)
    config.base_model_name_or_path = model.name_or_path
    config.inference_mode = not is_trainable
    _take_generation_config(model, adapter)
    try:
        renamed = _text_model_mapping(model, adapter, config)
        dropping = nullcontext() if renamed is None else model.register_load_state_dict_pre_hook(_drop_image_encoder)
        with warnings.catch_warnings(), settings_moved_to_base(model, config), dropping:
            warnings.filterwarnings("error", ".*(missing|unexpected) adapter keys")
            return PeftModel.from_pretrained(
                model, adapter.name, is_trainable=is_trainable, config=config, key_mapping=renamed, **adapter.options
            )
    except SafetensorError as error:
        raise OSError(f"{adapter.name} is truncated or damaged ({error}). Copy or download it again.") from error
    except (RuntimeError, KeyError, UserWarning) as error:
        raise ValueError(
            f"The adapter {adapter.name} does not fit {model.name_or_path} ({' '.join(str(error).split()):.300}). Set "
            f"`base_model_name_or_path` in its {CONFIG} to the model that it was trained on, with any added tokens."
        ) from error


def _text_model_mapping(model: PreTrainedModel, adapter: Source, config: Any) -> dict[str, str] | None:
    """An adapter may have been trained on a model with an image encoder, of which only the text model was loaded.

    Its config is then aimed at the modules that its file holds, and this returns how PEFT must rename its tensors.
    """
    path = adapter.find(ADAPTER_WEIGHTS[0])
    if path is None or any(name.startswith(WRAPPED) for name, _ in model.named_modules()):
        return None
    with safe_open(path, "pt") as file:
        adapted = [found[1] for found in map(LORA_TENSOR.fullmatch, file.keys()) if found]
    if not any(name.startswith(WRAPPED) for name in adapted):
        return None
    config.target_modules = {name.replace(WRAPPED, "model.") for name in adapted if ".visual." not in name}
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    for patterns in (config.rank_pattern, config.alpha_pattern):
        patterns |= {name.replace("language_model.", ""): value for name, value in patterns.items()}
    return {rf"^{WRAPPED}": "model."}


def _drop_image_encoder(_: nn.Module, tensors: dict[str, Any], *__: Any) -> None:
    """Text never passes through it."""
    for name in [name for name in tensors if ".model.visual." in name]:
        del tensors[name]


def _take_generation_config(model: PreTrainedModel, adapter: Source) -> None:
    """Its fields replace the base's. transformers refuses to save options of sampling beside `do_sample=False`."""
    if (saved := adapter.read_json("generation_config.json")) is not None:
        unused = SAMPLING if saved.get("do_sample") is False else ()
        own = {name: value for name, value in model.generation_config.to_dict().items() if name not in unused}
        # Without the last field, transformers would drop our options from it.
        model.generation_config = GenerationConfig.from_dict(own | saved | {"_from_model_config": False})


def _merged(adapted: PeftModel, adapter: Source) -> Any:
    untie_if_adapted(adapted.get_base_model())
    try:
        model = adapted.merge_and_unload()
    except (NotImplementedError, AttributeError, ValueError) as error:
        raise _cannot_merge(adapter, str(error).rstrip(".")) from error
    for parameter in model.parameters():  # PEFT froze them
        parameter.requires_grad_(parameter.is_floating_point())
    model.name_or_path = adapter.name
    return model


def untie_if_adapted(model: PreTrainedModel) -> None:
    """An update to the embeddings or to the head would otherwise be merged into both."""
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_adapted = hasattr(embeddings, "base_layer") or hasattr(head, "base_layer")
    if is_adapted and getattr(model.config, "tie_word_embeddings", False):
        head = getattr(head, "base_layer", head)
        if isinstance(head, nn.Linear):
            head.weight = nn.Parameter(head.weight.detach().clone())
            model.config.tie_word_embeddings = False


def load_model(name: str, *, keep_adapter: bool = False, **options: Any) -> Any:
    """An adapter is merged into its base, or with `keep_adapter` stays on it, ready to be trained further.

    Whatever our classes can load, they do.
    """
    *adapters, whole = lineage(name, options)
    fields = whole.read_json("config.json") or {}
    model_class = MODELS.get(model_type_of(fields) or "", AutoModelForCausalLM)
    model = model_class.from_pretrained(whole.name, **options | whole.options)
    model = with_adapters(model, adapters, keep_adapter)
    require(
        isinstance(model.config, RecurrentConfig) or repeats_and_strategy({}, vars(model.generation_config))[0] == 1,
        f"The generation config of {name} has it read each prompt more than once, which a {model.config.model_type} of "
        "transformers' cannot. Remove `prompt_repeats` from it, and use --repeats.",
    )
    return model


def load_recurrent_model(name: str, *, keep_adapter: bool = False, **options: Any) -> Any:
    """As `load_model`, for our own architectures only."""
    whole = lineage(name, options)[-1]
    fields = whole.read_json("config.json")
    if fields is None:
        raise FileNotFoundError(f"{name} has no config.json; give the folder or hub id of a checkpoint or an adapter.")
    if model_type_of(fields) is None:
        raise unsupported(whole.name, fields)
    return load_model(name, keep_adapter=keep_adapter, **options)


def tokenizer_source(name: str, config: PreTrainedConfig) -> str | None:
    """The checkpoint itself if it has a tokenizer, or an adapter's base, or the one that its format is known to use."""
    own = (source.name for source in lineage(name) if has_tokenizer(source))
    return next(own, getattr(config, "tokenizer_id", None))


def load_tokenizer(name: str, config: PreTrainedConfig, override: str | None = None) -> Any:
    source = override or tokenizer_source(name, config)
    if source is None:
        raise FileNotFoundError(
            f"{name} has no tokenizer, and none is known for it. Save one there, or use --tokenizer."
        )
    pinned = {} if override else {found.name: found.options for found in lineage(name)}.get(source, {})
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, **pinned)
    except OSError as error:
        raise OSError(f"The tokenizer {source} could not be loaded. Name a copy with --tokenizer.") from error
    rows = config.get_text_config().vocab_size
    require(
        all(_is_never_read(tokenizer, token) for token in range(rows, len(tokenizer))),
        f"The tokenizer {source} has {len(tokenizer)} tokens, but the model has only {rows}. Name the model's own with "
        "--tokenizer.",
    )
    return tokenizer


def _is_never_read(tokenizer: Any, token: int) -> bool:
    """A special token that nothing puts into a prompt needs no row. Gemma 3 has one that stands for an image."""
    added = tokenizer.added_tokens_decoder.get(token)
    in_use = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id
    is_idle = added is not None and added.special and token not in in_use
    return is_idle and added.content not in str(tokenizer.chat_template)
