"""Takes a request's fields one by one. Any that is left, and could bear on the answer, is refused."""

import json
from typing import Any

from transformers import GenerationConfig

from read_twice.server.job import Job
from read_twice.support.checks import is_number, require, require_flag, require_integer

NO_BEARING = (
    "user", "safety_identifier", "metadata", "store", "service_tier",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
)  # fmt: skip
# Fields that are not supported, and the one value of each that asks for nothing.
IDLE_VALUES = {
    "n": 1, "best_of": 1, "logprobs": False, "top_logprobs": 0, "echo": False, "suffix": "", "modalities": ["text"],
    "response_format": {"type": "text"}, "text": {"format": {"type": "text"}}, "include": [], "background": False,
    "truncation": "disabled",
}  # fmt: skip
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
OUR_OPTIONS = ("prompt_repeats", "prefix_strategy")
NOT_OPTIONS = ("transformers_version", "_from_model_config")  # a saved config has them
REFUSED_OPTIONS = ("max_length", "stop_strings", "token_healing", "is_assistant", "return_dict_in_generate")
# Words in the names of the options that take text, a list or an object.
STRUCTURED = (
    "_id", "suppress", "bias", "strings", "strategy", "implementation", "config", "early_stopping", "decay", "layers"
)  # fmt: skip
MAX_STOPS = 64


class Fields:
    """A request's body. A null counts as absent."""

    def __init__(self, body: dict[str, Any]) -> None:
        self.left = {name: value for name, value in body.items() if value is not None and name not in NO_BEARING}

    def take(self, name: str, default: Any = None) -> Any:
        return self.left.pop(name, default)

    def flag(self, name: str, default: bool) -> bool:
        require_flag(name, value := self.take(name, default))
        return value

    def number(self, name: str, lowest: float, highest: float) -> float | None:
        value = self.take(name)
        return None if value is None else _within(name, value, lowest, highest)

    def object(self, name: str) -> dict[str, Any]:
        require(isinstance(value := self.take(name, {}), dict), f"`{name}` must be an object.")
        return value

    def require_all_taken(self) -> None:
        for name, value in self.left.items():
            if name not in IDLE_VALUES:
                is_option = name in {*GenerationConfig().to_dict(), *OUR_OPTIONS} - {*REFUSED_OPTIONS}
                cure = "Put it inside `generation_config`" if is_option else "Leave it out"
                raise ValueError(f"This server does not support `{name:.40}` here. {cure}.")
            idle = json.dumps(IDLE_VALUES[name])
            require(json.dumps(value) == idle, f"This server supports `{name}` only as {idle}. Leave it out.")


def _within(name: str, value: Any, lowest: float, highest: float) -> float:
    is_valid = is_number(value) and lowest <= value <= highest
    require(is_valid, f"`{name}` must be a number from {lowest} to {highest}, not {value!r:.40}.")
    return float(value)


def read_job(fields: Fields, max_tokens: int) -> Job:
    """Takes the fields that say how to write the answer. `max_tokens` is the limit if they set none."""
    options = {"max_new_tokens": max_tokens} | _generation_config(fields) | _limit(fields) | _sampling(fields)
    require_integer("max_new_tokens", options["max_new_tokens"])
    seed = fields.take("seed")
    require(seed is None or (type(seed) is int and abs(seed) < 2**63), "`seed` must be an integer of 64 bits.")
    return Job(
        options,
        seed,
        biases=[_bias(*entry) for entry in fields.object("logit_bias").items()],
        frequency_penalty=fields.number("frequency_penalty", -2, 2) or 0.0,
        presence_penalty=fields.number("presence_penalty", -2, 2) or 0.0,
    )


def read_stop(fields: Fields) -> list[str]:
    given = fields.take("stop", [])
    texts = given if isinstance(given, list) else [given]
    require(
        len(texts) <= MAX_STOPS and all(isinstance(text, str) and text for text in texts),
        f"`stop` must be a string, or a list of at most {MAX_STOPS}, and none may be empty.",
    )
    return texts


def _limit(fields: Fields) -> dict[str, int]:
    limits = {name: value for name in LIMITS if (value := fields.take(name)) is not None}
    for name, value in limits.items():
        require_integer(name, value)
    require(len(set(limits.values())) <= 1, f"`{'` and `'.join(limits)}` disagree. Give one.")
    return {"max_new_tokens": max(limits.values())} if limits else {}


def _sampling(fields: Fields) -> dict[str, Any]:
    """`generate` ignores both fields unless it is also told to sample."""
    temperature, top_p = fields.number("temperature", 0, 100), fields.number("top_p", 0, 1)
    if temperature == 0:
        return {"do_sample": False}
    given = {name: value for name, value in (("temperature", temperature), ("top_p", top_p)) if value is not None}
    return given | {"do_sample": True} if temperature is not None or top_p not in (None, 1) else given


def _bias(token: str, bias: Any) -> tuple[int, float]:
    require(token.isdecimal(), f"The keys of `logit_bias` must be token ids, not {token!r:.40}.")
    return int(token), _within("logit_bias", bias, -100, 100)


def _generation_config(fields: Fields) -> dict[str, Any]:
    """transformers' own field: options of `generate`, as JSON text."""
    given = fields.take("generation_config", {})
    try:
        given = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise ValueError(f"`generation_config` is not valid JSON ({error}).") from None
    require(isinstance(given, dict), "`generation_config` must be a JSON object, or the text of one.")
    options = {name: value for name, value in given.items() if value is not None and name not in NOT_OPTIONS}
    known = {*GenerationConfig().to_dict(), *OUR_OPTIONS} if options else set()
    for name, value in options.items():
        require(name in known, f"`generation_config` has `{name:.40}`, which is no option of `generate`.")
        is_structured = any(word in name for word in STRUCTURED)
        require(is_structured or isinstance(value, int | float), f"`{name}` must be a number, true or false.")
        asks_for_more = name.startswith("output_") or (name == "num_return_sequences" and value != 1)
        is_refused = value and (name in REFUSED_OPTIONS or asks_for_more)
        require(not is_refused, f"This server does not support `{name}` in `generation_config`. Leave it out.")
    return options
