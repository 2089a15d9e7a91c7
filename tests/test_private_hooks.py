"""The private parts of other libraries that we rely on. A rename there would otherwise skip our code in silence."""

import inspect
import re
from types import MethodType

import pytest
import torch
from helpers import tiny
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from transformers import Cache, GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel, TrainingArguments
from transformers.generation.utils import GENERATION_MODES_MAPPING

import read_twice
from read_twice.runtime.trl import is_trls_forward

# Each method, its owner, a method of the owner that must call it, and the arguments that we take by position.
OVERRIDDEN = {
    "_prepare_cache_for_generation": (
        GenerationMixin, "generate", ["generation_config", "model_kwargs", "generation_mode"]
    ),
    "_get_logits_processor": (GenerationMixin, "generate", []),
    "_get_stopping_criteria": (GenerationMixin, "generate", []),
    "_upload_modified_files": (PreTrainedModel, "save_pretrained", ["working_dir", "repo_id", "files_timestamps"]),
    "_load_from_state_dict": (torch.nn.Module, "load_state_dict", ["state_dict"]),
    "_init_weights": (PreTrainedModel, "_initialize_weights", ["module"]),
}  # fmt: skip
# Attributes that we set or read, and a class whose module must use them.
ATTRIBUTES = {
    "_tied_weights_keys": PreTrainedModel,
    "_keys_to_ignore_on_load_unexpected": PreTrainedModel,
    "_no_split_modules": PreTrainedModel,
    "_keep_in_fp32_modules_strict": PreTrainedModel,
    "_skip_keys_device_placement": PreTrainedModel,
    "_supports_sdpa": PreTrainedModel,
    "_hf_peft_config_loaded": PreTrainedModel,
    "_is_user_defined": GenerationMixin,
    "_from_model_config": GenerationConfig,
    "_attn_implementation": PreTrainedConfig,
    "_n_gpu": TrainingArguments,
}


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_transformers_still_calls_the_method_that_we_override(name):
    owner, caller, arguments = OVERRIDDEN[name]
    assert hasattr(owner, name), f"transformers renamed {owner.__name__}.{name}"
    assert f".{name}(" in inspect.getsource(getattr(owner, caller)), f"`{caller}` no longer calls `{name}`"
    assert list(inspect.signature(getattr(owner, name)).parameters)[1 : len(arguments) + 1] == arguments


def test_transformers_still_samples_through_the_method_that_we_override():
    assert GENERATION_MODES_MAPPING["greedy_search"] == GENERATION_MODES_MAPPING["sample"] == "_sample"
    theirs, ours = (inspect.signature(cls._sample).parameters for cls in (GenerationMixin, read_twice.JRTForCausalLM))
    assert list(theirs) == list(ours)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_transformers_still_uses_the_attribute(name):
    assert re.search(rf"\b{name}\b", inspect.getsource(inspect.getmodule(ATTRIBUTES[name])))


def test_every_private_override_is_listed_here():
    exported = [value for value in vars(read_twice).values() if inspect.isclass(value)]
    ours = {base for cls in exported for base in cls.__mro__ if base.__module__.startswith("read_twice.")}
    private = {name for cls in ours for name in vars(cls) if re.match(r"_[a-z]", name)}
    theirs = {name for cls in (PreTrainedModel, GenerationMixin, PreTrainedConfig, Cache) for name in dir(cls)}
    generated = {"_abc_impl", "_can_record_outputs"}
    assert (private & theirs) - generated <= OVERRIDDEN.keys() | ATTRIBUTES.keys() | {"_sample"}


@pytest.mark.parametrize("name", ["enable_adapters", "set_adapter", "update"])
def test_pefts_wrapper_still_has_the_methods_that_we_follow(name):
    assert callable(getattr(ModulesToSaveWrapper, name))


def test_trl_still_replaces_forward_with_a_method_that_we_know():
    model = tiny("ssm")
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model)
    assert is_trls_forward(MethodType(model.forward.__wrapped__, model))


@pytest.mark.parametrize("name", ["adapter_layer_names", "active_adapters", "disable_adapters"])
@pytest.mark.parametrize("layer", [BaseTunerLayer, ModulesToSaveWrapper])
def test_pefts_layers_still_say_which_adapters_are_at_work(layer, name):
    assert hasattr(layer, name)
    assert hasattr(BaseTunerLayer, "merged_adapters")


def test_the_harness_still_calls_loglikelihood_tokens():
    theirs = pytest.importorskip("lm_eval.models.huggingface").HFLM
    assert "self._loglikelihood_tokens(" in inspect.getsource(theirs.loglikelihood_rolling)
    assert "self._loglikelihood_tokens(" in inspect.getsource(super(theirs, theirs).loglikelihood)
    assert hasattr(theirs, "_detect_batch_size")
