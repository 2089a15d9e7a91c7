"""The models that are measured beside llama.cpp, in each of our number formats and in theirs."""

from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.llama_cpp import LlamaCpp, Peer
from read_twice import GatedSSMConfig
from read_twice.conversion.convert import convert
from read_twice.conversion.quantize import quantize

SLOTS = 1024
NARROW = "int8, 16-bit window"


def random_mamba() -> Any:
    """The same weights every time, so that its GGUF files can be kept."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(GatedSSMConfig(), dtype="float32").eval()


class Subject:
    """Loads nothing until it is needed, so that a resumed run skips what it has measured."""

    name: str
    kinds = ("float32", "int8", "int4")
    is_large = False  # it is then timed only in int8, decoding one sequence

    def __init__(self, llama: LlamaCpp) -> None:
        self.llama, self.models = llama, {}

    def load(self, **fields: Any) -> Any:
        raise NotImplementedError

    def original(self) -> Any:
        return self.ours("float32")

    def ours(self, kind: str) -> Any:
        if kind not in self.models:
            if kind == NARROW:
                model = quantize(self.load(window_dtype="bfloat16"), "int8")
            else:
                model = self.load() if kind == "float32" else quantize(self.ours("float32"), kind)
            model.generation_config.eos_token_id = None  # every contender writes the same number of tokens
            self.models[kind] = model
        return self.models[kind]

    @cached_property
    def peer(self) -> Peer:
        peer = Peer.of(self.llama, self.original())  # a teacher is freed before our copy of it is loaded
        return peer.checked_against(self.ours("float32"))


class Mamba(Subject):
    name = "Mamba-2 130m"

    def load(self) -> Any:
        return random_mamba()


class SmolLM2(Subject):
    name, kinds = "SmolLM2-135M", (*Subject.kinds, NARROW)

    @property
    def teacher(self) -> str:
        return f"HuggingFaceTB/{self.name}-Instruct"

    def load(self, **fields: Any) -> Any:
        folder = self.llama.cache / f"{self.name}-{SLOTS}-slots"
        if not folder.exists():
            convert(self.teacher, folder, slots=SLOTS)
        return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **fields)

    def original(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.teacher, dtype="float32")

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.teacher)


class MediumSmolLM2(SmolLM2):
    name, kinds, is_large = "SmolLM2-360M", ("int8",), True


class LargeSmolLM2(MediumSmolLM2):
    name = "SmolLM2-1.7B"
