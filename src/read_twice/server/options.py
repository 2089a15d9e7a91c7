"""A request's `generation_config`: those options of `generate` that a client may set."""

import functools
from typing import Any

from transformers import GenerationConfig

from read_twice.server.settings import MAX_BEAMS, MAX_NEW_TOKENS
from read_twice.support.checks import require

COLDEST = 1e-5  # a lower temperature is greedy
OUR_OPTIONS = ("prompt_repeats", "prefix_strategy")
NOT_OPTIONS = ("transformers_version", "_from_model_config")  # a saved config has them
REFUSED_OPTIONS = ("max_length", "stop_strings", "token_healing", "is_assistant", "return_dict_in_generate")
STRUCTURED_OPTIONS = (  # they take text, a list or an object; all others take a number or a flag
    "bad_words_ids", "begin_suppress_tokens", "cache_config", "cache_implementation",
    "compile_config", "continuous_batching_config", "decoder_start_token_id", "dola_layers", "early_stopping",
    "eos_token_id", "exponential_decay_length_penalty", "force_words_ids", "forced_eos_token_id", "prefix_strategy",
    "sequence_bias", "stop_strings", "suppress_tokens", "watermarking_config",
)  # fmt: skip
LARGEST = {"num_beams": MAX_BEAMS, "max_new_tokens": MAX_NEW_TOKENS, "prompt_lookup_num_tokens": 256}


@functools.cache
def _known() -> set[str]:
    return {*GenerationConfig().to_dict(), *OUR_OPTIONS}


def is_option(name: str) -> bool:
    return name in _known() and name not in REFUSED_OPTIONS


def generation_options(given: dict[str, Any]) -> dict[str, Any]:
    """The options that a request sets, after checking them."""
    options = {name: value for name, value in given.items() if value is not None and name not in NOT_OPTIONS}
    for name, value in options.items():
        require(name in _known(), f"`generation_config` has `{name:.40}`, which is no option of `generate`.")
        is_structured = name in STRUCTURED_OPTIONS
        require(is_structured or isinstance(value, int | float), f"`{name}` must be a number, true or false.")
        asks_for_more = name.startswith("output_") or (name == "num_return_sequences" and value != 1)
        is_refused = value and (name in REFUSED_OPTIONS or asks_for_more)
        require(not is_refused, f"This server does not support `{name}` in `generation_config`. Leave it out.")
        if most := LARGEST.get(name):
            require(type(value) is int and 1 <= value <= most, f"`{name}` must be a whole number from 1 to {most:,}.")
    if 0 <= options.get("temperature", 1) < COLDEST:
        return {name: value for name, value in options.items() if name != "temperature"} | {"do_sample": False}
    return options
