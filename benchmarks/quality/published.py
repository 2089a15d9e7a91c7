"""Checks published checkpoints with their real weights. `./run published` runs it. What cannot be fetched is "not run".

Each gets four checks: its logits against transformers', its perplexity in floats and in int8, one answer read once and
twice, and one tool call. The exit status is 1 if a check fails, and 2 if no checkpoint could be fetched.
"""

import argparse
import gc
import math
import os
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, logging

from read_twice import Toolbox, jrt_prompt, to_mamba2
from read_twice.conversion.loading import load_model, load_tokenizer
from read_twice.conversion.quantize import quantize
from read_twice.conversion.source import Source
from read_twice.conversion.teacher import ARCHITECTURES, converted_model, load_teacher

CHECKPOINTS = (  # the smallest of each family
    "Qwen/Qwen3.5-0.8B",
    "ibm-granite/granite-4.0-h-350m",
    "nvidia/NVIDIA-Nemotron-3-Nano-4B-BF16",
    "tiiuae/Falcon-H1-Tiny-90M-Instruct",
    "ibm-ai-platform/Bamba-9B-v2",
    "hazyresearch/JRT-360M-30B",
    "hazyresearch/based-360M-30B",
    "state-spaces/mamba2-130m",
)
TEXT = Path(__file__).parents[2] / "LICENSE"
TOKENS = 512  # of that text. The first half is the prompt, and the second is scored.
COMPARED_TOKENS = 64
TOLERANCES = {"float32": 1e-3, "bfloat16": 1e-1}  # of the largest logit
MOST_PERPLEXITY = 100  # any trained model is far below it, and one that is wired wrongly is far above
MOST_INT8_LOSS = 0.05  # of the perplexity
CONTEXT = "The bridge at Harlow Ford was opened in 1874. It is made of iron, and spans 61 metres."
WEATHER = {
    "name": "get_weather",
    "description": "Gives the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lisbon"]}}, "required": ["city"]},
}


class CheckFailed(Exception):
    pass


def expect(condition: bool, finding: str) -> str:
    if not condition:
        raise CheckFailed(finding)
    return finding


class Checkpoint:
    """Making one fetches it, and raises OSError if that fails."""

    def __init__(self, name: str) -> None:
        self.name = name
        source = Source(name)
        self.fields = source.read_json("config.json") or {}
        weights = sum(tensor.numel() for tensor in source.read_tensors().values() if isinstance(tensor, torch.Tensor))
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.dtype = "float32" if 10 * weights < memory else "bfloat16"  # two copies, and one in int8
        if self.fields.get("model_type") in ARCHITECTURES:
            self.model = converted_model(load_teacher(name, self.dtype, needs_full_attention=False))
        else:
            self.model = load_model(name, dtype=self.dtype)
        self.tokenizer = load_tokenizer(name, self.model.config)

    @cached_property
    def ids(self) -> torch.Tensor:
        return self.tokenizer(TEXT.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids[:, :TOKENS]

    def _stock(self) -> Any:
        if "model_type" not in self.fields:  # state-spaces' format, which transformers reads only once it is exported
            return to_mamba2(self.model) if self.model.config.model_type == "gated_ssm" else None
        if self.fields["model_type"] == "gpt2":  # as the official JRT and Based call themselves
            return None
        return AutoModelForCausalLM.from_pretrained(self.name, dtype=self.dtype)

    def logits(self) -> str:
        if (stock := self._stock()) is None:
            return "not compared, since transformers has no such class"
        found, expected = (model(self.ids[:, :COMPARED_TOKENS]).logits.float() for model in (self.model, stock))
        gap = float((found - expected).abs().max() / expected.abs().max())
        return expect(gap <= TOLERANCES[self.dtype], f"within {gap:.1e} of transformers' largest, in {self.dtype}")

    def perplexity(self) -> str:
        labels = self.ids.masked_fill(torch.arange(self.ids.shape[1]) < self.ids.shape[1] // 2, -100)
        models = self.model, quantize(self.model, "int8", dtype=torch.float32)
        floats, int8 = (math.exp(model(self.ids, labels=labels).loss) for model in models)
        is_sound = floats <= MOST_PERPLEXITY and int8 <= floats * (1 + MOST_INT8_LOSS)
        return expect(is_sound, f"{floats:.2f} in {self.dtype}, {int8:.2f} in int8")

    def answer(self) -> str:
        texts = []
        for repeats in (1, 2):
            inputs = jrt_prompt(self.tokenizer, CONTEXT, "When was the bridge opened?", repeats, cue="It was opened in")
            written = self.model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs.input_ids.shape[1] :]
            texts.append(self.tokenizer.decode(written, skip_special_tokens=True).strip())
        return expect(any("1874" in text for text in texts), f"once {texts[0]!r}, twice {texts[1]!r}")

    def tool_call(self) -> str:
        toolbox = Toolbox(self.model, self.tokenizer, [WEATHER], embedder=None)
        calls = toolbox.call("What is the weather in Lisbon?", tool_choice="get_weather").calls
        return expect(len(calls) == 1, ", ".join(f"{name}({arguments})" for name, arguments in calls) or "none")


def passes(name: str, check: Callable[[], str]) -> bool:
    try:
        print(f"  ok      {name}: {check()}", flush=True)
    except (CheckFailed, ValueError) as error:
        print(f"  FAILED  {name}: {error}", flush=True)
        return False
    return True


@torch.no_grad()
def outcome(name: str) -> str:
    print(name, flush=True)
    try:
        checkpoint = Checkpoint(name)
    except OSError as error:
        print(f"  not run: {str(error).splitlines()[0]:.200}")
        return "not run"
    except ValueError as error:
        print(f"  FAILED  loading: {error}")
        return "failed"
    checks = checkpoint.logits, checkpoint.perplexity, checkpoint.answer, checkpoint.tool_call
    results = [passes(check.__name__.replace("_", " "), check) for check in checks]
    return "passed" if all(results) else "failed"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=CHECKPOINTS, help="hub ids or folders")
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    outcomes = []
    for name in parser.parse_args(arguments).names:
        outcomes.append(outcome(name))
        gc.collect()
    print(", ".join(f"{outcomes.count(kind)} {kind}" for kind in ("passed", "failed", "not run")))
    return 1 if "failed" in outcomes else 0 if "passed" in outcomes else 2


if __name__ == "__main__":
    sys.exit(main())
