"""Whole models with random weights, through `generate` and through a training step."""

import copy
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.harness import Harness, Reported, require_agreement
from benchmarks.peers.llama_cpp import LlamaCpp, Peer
from benchmarks.speed.subjects import random_mamba
from read_twice import GatedSSMConfig, JRTConfig, to_mamba2

NEW_TOKENS = 32
VOCABULARY = 50000
KINDS = ("F32", "F16", "BF16")


def generate(model: Any, ids: torch.Tensor, new: int, **options: Any) -> torch.Tensor:
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False, **options)


class Models:
    def __init__(self, bench: Harness, llama_build: LlamaCpp | None) -> None:
        self.bench, self.llama_build = bench, llama_build
        self.tolerance = 5e-2 if bench.on_gpu else 1e-3

    def build(self, config: Any) -> Any:
        with self.bench.device:
            return AutoModelForCausalLM.from_config(config, dtype="bfloat16" if self.bench.on_gpu else "float32").eval()

    def ids(self, batch: int, length: int) -> torch.Tensor:
        return torch.randint(VOCABULARY, (batch, length), device=self.bench.device)

    @cached_property
    def mamba(self) -> Any:
        return self.build(GatedSSMConfig()) if self.bench.on_gpu else random_mamba()

    @cached_property
    def jrt(self) -> Any:
        return self.build(JRTConfig())

    @cached_property
    def narrow(self) -> Any:
        model, ids = copy.deepcopy(self.mamba).bfloat16(), self.ids(1, 8)
        require_agreement("bfloat16", model(ids).logits, self.mamba(ids).logits, 5e-2)
        return model

    @cached_property
    def peer(self) -> Any:
        model, ids = to_mamba2(self.mamba).to(self.bench.device), self.ids(1, 70)
        for block in [] if self.bench.on_gpu else model.backbone.layers:
            block.mixer.chunk_size = 64  # its best on a CPU; see the scan's results
        require_agreement("transformers", model(ids).logits, self.mamba(ids).logits, self.tolerance)
        return model

    @cached_property
    def llama(self) -> Any:
        """A Transformer of the 130m model's size: 128.9M parameters against 129.0M."""
        sizes = {"hidden_size": 768, "intermediate_size": 2240, "num_hidden_layers": 12, "num_attention_heads": 12}
        rest = {"tie_word_embeddings": True, "max_position_embeddings": 2**17, "eos_token_id": None}
        return self.build(LlamaConfig(vocab_size=50288, **sizes, **rest))

    @cached_property
    def llama_cpp(self) -> Peer | None:
        return self.llama_build and Peer.of(self.llama_build, self.mamba).checked_against(self.mamba)

    def in_llama_cpp(self, kind: str, batch: int, prompt: int, new: int) -> Reported:
        """Reading `prompt` tokens or writing `new` ones, whichever is not zero."""
        prefill, decode = self.llama_cpp.time(kind, self.llama_cpp.settings()[0], batch, prompt or 1, new or 1)
        return Reported(prefill if prompt else decode)

    def mamba_prefill(self, batch: int, length: int) -> None:
        if self.bench.wants(work="Mamba-2 prefill", batch=batch, length=length):
            models = {"ours": self.mamba, "transformers": self.peer}
            contenders = {name: partial(generate, model, self.ids(batch, length), 1) for name, model in models.items()}
            if self.llama_cpp:
                contenders["llama.cpp"] = partial(self.in_llama_cpp, "F32", batch, length, 0)
            self.bench.compare(contenders, rounds=1, budget=30)

    def mamba_decode(self, batch: int) -> None:
        if self.bench.wants(work="Mamba-2 decode", batch=batch, length=NEW_TOKENS):
            models = {"ours": self.mamba, "ours, bfloat16": self.narrow, "transformers": self.peer, "Llama": self.llama}
            contenders = {name: partial(generate, m, self.ids(batch, 1), NEW_TOKENS) for name, m in models.items()}
            for kind in KINDS if self.llama_cpp else ():
                contenders[f"llama.cpp, {kind}"] = partial(self.in_llama_cpp, kind, batch, 0, NEW_TOKENS)
            self.bench.compare(contenders, rounds=5, budget=8)

    def jrt_beside_its_linears(self, batch: int, length: int, new: int) -> None:
        """Replays exactly the calls that `generate` makes to the model's `nn.Linear` layers, and nothing else."""
        if not self.bench.wants(work="JRT prefill" if new == 1 else "JRT decode", batch=batch, length=max(length, new)):
            return
        calls, inputs = [], {}

        def note(module: nn.Module, args: tuple[torch.Tensor]) -> None:
            calls.append((module, inputs.setdefault(args[0].shape, args[0].contiguous())))

        def linears() -> None:
            for module, x in calls:
                module(x)

        ours = partial(generate, self.jrt, self.ids(batch, length), new)
        hooks = [m.register_forward_pre_hook(note) for m in self.jrt.modules() if isinstance(m, nn.Linear)]
        ours()
        for hook in hooks:
            hook.remove()
        self.bench.compare({"ours": ours, "linear layers alone": linears}, rounds=2, budget=10)

    def training_step(self, batch: int, length: int) -> None:
        if not self.bench.wants(work="Mamba-2 training step", batch=batch, length=length):
            return
        ids, losses = self.ids(batch, length), {}

        def step(model: Any) -> None:
            with torch.enable_grad():
                loss = model.train()(ids, labels=ids, use_cache=False).loss
                loss.backward()
            losses[model] = loss.detach()
            model.eval().zero_grad()
            require_agreement("the loss", losses[model], losses[self.mamba], self.tolerance)

        contenders = {"ours": partial(step, self.mamba), "transformers": partial(step, self.peer)}
        self.bench.compare(contenders, rounds=1, budget=60)

    def end_to_end(self, length: int, twice: bool, transformer: bool) -> None:
        """A prompt, then NEW_TOKENS more."""
        if self.bench.wants(work="generation", batch=1, length=length):
            ids = self.ids(1, length)
            contenders = {"ours": partial(generate, self.mamba, ids, NEW_TOKENS)}
            if twice:
                contenders["ours, read twice"] = partial(contenders["ours"], prompt_repeats=2)
            if transformer:
                contenders["Llama"] = partial(generate, self.llama, ids, NEW_TOKENS)
            self.bench.compare(contenders, rounds=1, budget=3)
