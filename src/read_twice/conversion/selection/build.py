"""Builds a converted model: the teacher's weights, a window of `slots` tokens, and heads to skim with."""

import copy
import dataclasses

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.jrt import JRTConfig
from read_twice.configuration.selection import MIN_SLOTS
from read_twice.conversion.selection.heads import choose_heads, skimming_depth
from read_twice.conversion.teacher import build_hybrid, exact_reach, hybrid_config
from read_twice.modeling_jrt.model import JRTForCausalLM, JRTModel
from read_twice.selection.text import Vocabulary
from read_twice.selection.vocabulary import prompt_format, token_table
from read_twice.support.checks import require, require_integer

DEFAULT_SLOTS = 1024
SINKS = 4


def selecting_model(
    teacher: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, slots: int | None = None
) -> JRTForCausalLM:
    """It shares the teacher's tensors. By default it has DEFAULT_SLOTS, or as many as the teacher attends to."""
    reach, marks = exact_reach(teacher.config), prompt_format(tokenizer)
    slots = min(DEFAULT_SLOTS, reach) if slots is None else slots
    require_integer("slots", slots, max(MIN_SLOTS, 2 * len(marks.opening)))
    require(slots <= reach, f"The teacher attends to at most {reach:,} tokens; lower --slots to that.")
    layer = {"sliding_window": slots - SINKS, "use_linear_branch": False}
    config = hybrid_config(teacher, [layer] * teacher.config.num_hidden_layers, None, num_sink_tokens=SINKS)

    table = token_table(tokenizer)
    choice = choose_heads(_early_layers(teacher, config), tokenizer, Vocabulary.from_table(table), marks.opening)
    config.slots, config.selection_heads, config.prompt_format = slots, choice.heads, dataclasses.asdict(marks)
    per_group = config.num_attention_heads // config.for_layer(0).key_value_heads
    groups = sorted({(layer, head // per_group) for layer, head in choice.heads})
    measured = {
        "model.skimmer.query_mean": torch.stack([choice.query_mean[layer, head] for layer, head in choice.heads]),
        "model.skimmer.key_mean": torch.stack([choice.key_mean[layer, group] for layer, group in groups]),
        "model.skimmer.token_table": table,
    }
    return build_hybrid(teacher, config, measured)


def _early_layers(teacher: PreTrainedModel, whole: JRTConfig) -> JRTModel:
    """The layers that may skim, in float32 and on the accelerator if there is one."""
    config, depth = copy.deepcopy(whole), skimming_depth(whole.num_hidden_layers)
    assert config.layer_types is not None
    assert config.layer_overrides is not None
    config.num_hidden_layers = depth
    config.layer_types, config.layer_overrides = config.layer_types[:depth], config.layer_overrides[:depth]
    with torch.device("meta"):
        backbone = JRTModel(config)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    theirs = teacher.model.state_dict()
    weights = {name: theirs[name.replace(".mixer.", ".self_attn.")] for name in backbone.state_dict()}
    backbone.load_state_dict({name: t.to(device, torch.float32) for name, t in weights.items()}, assign=True)
    return backbone.eval()
