"""Recurrent language models that recall what they read. Importing registers them with transformers' Auto classes."""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from transformers.activations import ACT2FN

from read_twice.configuration.base import RecurrentConfig
from read_twice.configuration.gated_ssm import GatedSSMConfig
from read_twice.configuration.jrt import JRTConfig
from read_twice.conversion.convert import convert
from read_twice.conversion.custom_code import AUTO_CLASSES
from read_twice.conversion.export import to_mamba2
from read_twice.conversion.foreign import (
    OfficialActivation,
    guard_published_base,
    read_foreign,
    translate_config,
    use_fast_kernels,
)
from read_twice.conversion.migrate import upgrade_adapter, upgrade_state
from read_twice.conversion.upload import Publisher
from read_twice.documents.memory import Passage
from read_twice.documents.reader import Answer, Reader
from read_twice.modeling_gated_ssm.memory import forget_gates, memory_lengths
from read_twice.modeling_gated_ssm.model import (
    GatedSSMCache,
    GatedSSMForCausalLM,
    GatedSSMForSequenceClassification,
    GatedSSMForTokenClassification,
    GatedSSMModel,
)
from read_twice.modeling_gated_ssm.scaling import scale_decay
from read_twice.modeling_jrt.model import (
    JRTCache,
    JRTForCausalLM,
    JRTForSequenceClassification,
    JRTForTokenClassification,
    JRTModel,
)
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.parts import FeatureMap, Gate, Mixer, register
from read_twice.runtime.pretrained import RecurrentPreTrainedModel
from read_twice.runtime.quantization import register_quantization
from read_twice.support.example_models import example_model
from read_twice.text.prompt import jrt_prompt
from read_twice.tools.caller import ToolReply
from read_twice.tools.calls import Call
from read_twice.tools.schema_processor import SchemaLogitsProcessor
from read_twice.tools.toolbox import Toolbox
from read_twice.training.callbacks import DecayScheduleCallback, JRTCallback, MemoryLengthCallback
from read_twice.training.collators import DataCollatorForJRT, DataCollatorForSFT

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "Call",
    "DataCollatorForJRT",
    "DataCollatorForSFT",
    "DecayScheduleCallback",
    "FeatureMap",
    "Gate",
    "GatedSSMCache",
    "GatedSSMConfig",
    "GatedSSMForCausalLM",
    "GatedSSMForSequenceClassification",
    "GatedSSMForTokenClassification",
    "GatedSSMModel",
    "JRTCache",
    "JRTCallback",
    "JRTConfig",
    "JRTForCausalLM",
    "JRTForSequenceClassification",
    "JRTForTokenClassification",
    "JRTModel",
    "MemoryLengthCallback",
    "Mixer",
    "Passage",
    "Reader",
    "SchemaLogitsProcessor",
    "ToolReply",
    "Toolbox",
    "convert",
    "example_model",
    "forget_gates",
    "jrt_prompt",
    "memory_lengths",
    "register",
    "scale_decay",
    "to_mamba2",
    "use_fast_kernels",
]

RecurrentConfig.foreign_translator = staticmethod(translate_config)
RecurrentPreTrainedModel.foreign_reader = staticmethod(read_foreign)
RecurrentPreTrainedModel.after_foreign_loading = staticmethod(guard_published_base)
RecurrentPreTrainedModel.adapter_upgrader = staticmethod(upgrade_adapter)
RecurrentPreTrainedModel.publisher = Publisher()
RecurrentCache.upgrade_file = staticmethod(upgrade_state)
register_quantization()  # for programs, such as lm-eval, that read a config before they load its model
if "swiglu" not in ACT2FN:
    ACT2FN["swiglu"] = OfficialActivation
_AUTO = (AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoModelForTokenClassification)
for _config, *_models in (
    (JRTConfig, JRTModel, JRTForCausalLM, JRTForSequenceClassification, JRTForTokenClassification),
    (
        GatedSSMConfig,
        GatedSSMModel,
        GatedSSMForCausalLM,
        GatedSSMForSequenceClassification,
        GatedSSMForTokenClassification,
    ),
):
    AutoConfig.register(_config.model_type, _config, exist_ok=True)
    _family = AUTO_CLASSES.setdefault(_config.model_type, {"AutoConfig": _config})
    for _auto, _model in zip(_AUTO, _models, strict=True):
        _auto.register(_config, _model, exist_ok=True)
        _family[_auto.__name__] = _model
