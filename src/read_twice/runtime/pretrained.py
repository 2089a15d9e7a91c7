"""Initialisation, loading and saving for both models, and what they and PEFT must know about each other."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init

from read_twice.configuration.base import RecurrentConfig
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.quantization import QuantizedEmbedding, QuantizedLinear, register_quantization
from read_twice.support.checks import require
from read_twice.support.dependencies import warn_if_untested


def register_lora_targets(model_type: str, pattern: str) -> None:
    """What LoRA adapts when `target_modules` is not given."""
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as targets
    except ImportError:  # a Hub repository's copy of this code needs only transformers and torch
        return
    targets.setdefault(model_type, pattern)


def adapted_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "get_base_layer")]


def adapters_at_work(model: nn.Module) -> list[str]:
    """The active adapters, or none while they are turned off."""
    layers = adapted_layers(model)
    return [] if not layers or layers[0].disable_adapters else list(layers[0].active_adapters)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts a model in evaluation mode, and afterwards each module back in its own."""
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        yield
    finally:
        for module in training:
            module.training = True


# Given a config class, a folder or hub id and `from_pretrained`'s options, returns the options that load another
# format's checkpoint (`config`, `state_dict`, `generation_config`), or None for a checkpoint of ours.
ForeignReader = Callable[[type[RecurrentConfig], str, dict[str, Any]], dict[str, Any] | None]
TASKS = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification")
EARLIER_SETTINGS = "adapter_settings"  # the module in which adapters of earlier releases kept a record


def name_some(names: Any) -> str:
    names = sorted(names)
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


class RecurrentPreTrainedModel(PreTrainedModel):
    """The base of every model class."""

    cache_class: ClassVar[type[RecurrentCache]]
    # The package root sets these four. A Hub repository's copy of the code runs without them.
    foreign_reader: ClassVar[ForeignReader | None] = None
    after_foreign_loading: ClassVar[Callable[[PreTrainedModel], None] | None] = None
    adapter_upgrader: ClassVar[Callable[[PreTrainedModel, dict[str, Tensor]], None] | None] = None
    publisher: ClassVar[Any] = None

    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _has_trained = False
    _no_split_modules = ["RecurrentBlock"]
    _skip_keys_device_placement = ["cache", "past_key_values"]

    def __init__(self, config: RecurrentConfig) -> None:
        config.check()
        super().__init__(config)
        # transformers reads the task from the class's name, which a user's subclass need not keep.
        names = [kind.__name__ for kind in type(self).__mro__]
        self.loss_type = next((task for name in names for task in TASKS if name.endswith(task)), None)

    def train(self, mode: bool = True) -> Any:
        """As in torch. Loading and every trainer call this, so it is where an untested library is noticed.

        Args:
            mode: true for training, and false for inference.
        """
        warn_if_untested()
        if mode and self.publisher is not None and self.base_model is not self and not self._has_trained:
            self._has_trained = True
            self.publisher.check_before_training(self)
        return super().train(mode)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        """As in transformers, in a saved folder's copy of this code. The package writes a model's code itself.

        Args:
            auto_class: the Auto class that loads it.
        """
        if cls.publisher is None:
            super().register_for_auto_class(auto_class)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding) and not isinstance(module, QuantizedLinear):
            init.normal_(module.weight, std=self.config.initializer_range * getattr(module, "init_scale", 1.0))
            if getattr(module, "bias", None) is not None:
                init.zeros_(module.bias)
        elif callable(initialise := getattr(type(module), "initialise", None)):
            initialise(module)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        """As in transformers, but it also reads the official formats, and refuses weights that do not all fit.

        Args:
            pretrained_model_name_or_path: a folder or hub id: one of ours, an official JRT or Based, a Mamba-2 in the
                state-spaces or transformers format, or a published hybrid.
            *args: as in transformers.
            **kwargs: transformers' options, such as `dtype` and `device_map`, and config fields to override. A folder
                with a subclass, a registered part or edited code needs `trust_remote_code=True`.
        """
        source = pretrained_model_name_or_path
        if source is not None and cls.publisher is not None:
            own_class = cls.publisher.class_to_load(cls, os.fspath(source), kwargs)
            if own_class is not cls:
                return own_class.from_pretrained(source, *args, **_with_config_for(own_class, kwargs))
        register_quantization()
        foreign = None
        if source is not None and cls.foreign_reader is not None:
            foreign = cls.foreign_reader(cls.config_class, os.fspath(source), kwargs)
        options = dict(kwargs if foreign is None else foreign)
        wants_info = options.pop("output_loading_info", False)
        allows_resizing = options.pop("ignore_mismatched_sizes", False)
        try:
            model, info = super().from_pretrained(
                source if foreign is None else None,
                *args,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that the error below can name the tensors
                **options,
            )
        except SafetensorError as error:
            damaged = _unreadable_files(source) or f"A weight file of {source}"
            raise OSError(f"{damaged} is truncated or damaged ({error}). Copy or download it again.") from error

        missing, unused = _apart_from_heads(model, info["missing_keys"], info["unexpected_keys"])
        if cls.publisher is not None:
            missing = cls.publisher.start_new_weights(model, missing, *args)
        misshapen = [f"{name} {tuple(a)} instead of {tuple(b)}" for name, a, b in info["mismatched_keys"]]
        faults = {"missing": missing, "unexpected": unused, "misshapen": not allows_resizing and misshapen}
        if any(faults.values()):
            listed = "; ".join(f"{kind}: {name_some(names)}" for kind, names in faults.items() if names)
            cure = "Use the config saved with them."
            if "misshapen: score." in listed:
                cure = "For a new head with other labels, pass `ignore_mismatched_sizes=True`."
            raise ValueError(f"The weights of {source} do not fit the config ({listed}). {cure}")
        if foreign is not None:
            model.name_or_path = model.config.name_or_path = os.fspath(source or "")
            model.base_model.name_or_path = model.name_or_path
            if cls.after_foreign_loading is not None:
                cls.after_foreign_loading(model)
        return (model, info) if wants_info else model

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """As in transformers, plus the modelling code, so that the folder loads where this package is absent."""
        folder = Path(save_directory)
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file; give a folder to save the model in.")
        if self.publisher is not None:
            self.publisher.prepare_folder(self, folder, args[0] if args else kwargs.get("is_main_process", True))
        super().save_pretrained(save_directory, *args, **kwargs)

    def push_to_hub(self, repo_id: str, *args: Any, tokenizer: Any = None, **kwargs: Any) -> Any:
        """Uploads the weights, code, generation config, a tokenizer and a model card in one commit.

        Args:
            repo_id: the repository, as "owner/name". A card that it, or the branch `revision`, already has is kept.
            *args: as in transformers.
            tokenizer: by default the one that the model was loaded beside, unless the repository has one.
            **kwargs: transformers' options, such as `private` and `token`.
        """
        require(
            self.publisher is not None or tokenizer is None,
            "Without the read-twice package, upload the tokenizer with `tokenizer.push_to_hub`.",
        )
        self.__dict__["_to_push"] = tokenizer, kwargs.get("tags") or []
        try:
            return super().push_to_hub(repo_id, *args, **kwargs)
        finally:
            del self.__dict__["_to_push"]

    def _upload_modified_files(
        self, working_dir: str, repo_id: str, files_timestamps: dict[str, float], **kwargs: Any
    ) -> Any:
        """Both `push_to_hub` and `save_pretrained(push_to_hub=True)` end here."""
        changed = set()
        if self.publisher is not None:
            tokenizer, tags = self.__dict__.get("_to_push", (None, []))
            changed = self.publisher.complete_upload(self, Path(working_dir), repo_id, kwargs, tokenizer, tags)
        unchanged = {name: time for name, time in files_timestamps.items() if name not in changed}
        return super()._upload_modified_files(working_dir, repo_id, unchanged, **kwargs)

    def load_adapter(self, peft_model_id: str | None = None, adapter_name: str | None = None, **kwargs: Any) -> Any:
        """As in transformers, but it refuses an adapter of an earlier release whose settings it would drop."""
        info = super().load_adapter(peft_model_id, adapter_name, **kwargs)
        require(
            not self._has_earlier_adapter(),
            f"The adapter {peft_model_id} has a decay scale or left padding in an earlier format. Load it with "
            "`PeftModel.from_pretrained`, and save it again.",
        )
        return info

    def _has_earlier_adapter(self) -> bool:
        configs = getattr(self, "peft_config", {}).values()
        return any(EARLIER_SETTINGS in (getattr(config, "modules_to_save", None) or ()) for config in configs)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], *args: Any, **kwargs: Any) -> None:
        """PEFT loads an adapter's tensors through this."""
        if self._has_earlier_adapter():
            upgrade = type(self).adapter_upgrader
            if upgrade is None:
                raise ValueError("This adapter has settings in an earlier format. Run `import read_twice` first.")
            upgrade(self, state_dict)
        super()._load_from_state_dict(state_dict, *args, **kwargs)

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Embedding:
        """As in transformers. It also updates `unpadded_vocab_size`, so that the added tokens can be generated.

        Args:
            new_num_tokens: the size of the tokenizer's vocabulary.
            *args: as in transformers.
            **kwargs: transformers' options, such as `pad_to_multiple_of`.
        """
        require(
            not isinstance(self.get_input_embeddings(), QuantizedEmbedding),
            "Quantised embeddings cannot be resized; call `model.dequantize()` first.",
        )
        mask = self.config.mask_token_id
        first_spare = self.config.unpadded_vocab_size
        embeddings = super().resize_token_embeddings(new_num_tokens, *args, **kwargs)
        if new_num_tokens is not None:
            self.config.unpadded_vocab_size = new_num_tokens if new_num_tokens < embeddings.num_embeddings else None
            was_spare = mask is not None and first_spare is not None and mask >= first_spare
            if was_spare and mask not in range(new_num_tokens, embeddings.num_embeddings):
                self.config.mask_token_id = None  # its row is now a real token's, or gone
        return embeddings


def _with_config_for(model_class: Any, options: dict[str, Any]) -> dict[str, Any]:
    """An Auto class has already read the config, as one of the package's. A folder's model may need its own class."""
    given = options.get("config")
    if not isinstance(given, RecurrentConfig) or type(given) is model_class.config_class:
        return options
    return options | {"config": model_class.config_class.from_dict(given.to_dict())}


def _apart_from_heads(
    model: PreTrainedModel, missing: Iterable[str], unused: Iterable[str]
) -> tuple[list[str], list[str]]:
    """Leaves out the heads of a checkpoint that was saved for another task. transformers' report names those."""
    task = model.loss_type  # such as "ForCausalLM"
    if task and any(name.endswith(task) for name in model.config.architectures or ()):
        return list(missing), list(unused)
    return (
        [name for name in missing if not name.startswith("score.")],
        [name for name in unused if not name.startswith(("score.", "lm_head."))],
    )


def _unreadable_files(folder: str | os.PathLike[str] | None) -> str:
    unreadable = []
    for path in Path(folder or "").glob("*.safetensors"):
        try:
            with safe_open(path, "pt"):
                pass
        except SafetensorError:
            unreadable.append(str(path))
    return name_some(unreadable)
