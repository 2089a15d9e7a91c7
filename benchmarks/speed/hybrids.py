"""Published hybrids at their true shapes, with random weights: beside llama.cpp, and in training beside transformers.

    python -m benchmarks.speed.hybrids RESULTS --cache DIR

Cases that RESULTS already holds are skipped. Needs Linux, `pip install gguf`, and for Qwen3.5-4B 30 GB of disk.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, logging

from benchmarks.harness import Harness, in_turns, require_agreement
from benchmarks.peers.build_llama_cpp import build
from benchmarks.peers.ik_llama_cpp import IkLlamaCpp
from benchmarks.peers.llama_cpp import UBATCHES, LlamaCpp, Peer, Settings, environment
from benchmarks.speed.beside_llama_cpp import (
    NEW_TOKENS,
    PROMPT,
    case,
    memory_alone,
    prefill_and_decode,
    record,
    timed_generate,
)
from benchmarks.speed.subjects import Mamba
from read_twice import GatedSSMConfig, GatedSSMForCausalLM
from read_twice.conversion.export import export
from read_twice.support.files import staged

QWEN = {
    "model_type": "qwen3_5_text", "vocab_size": 248320, "head_dim": 256, "linear_num_key_heads": 16,
    "tie_word_embeddings": True, "max_position_embeddings": 262144, "rms_norm_eps": 1e-6, "hidden_act": "silu",
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}  # fmt: skip
SHAPES: dict[str, dict[str, Any]] = {
    "granite-4.0-h-350m": {
        "model_type": "granitemoehybrid", "vocab_size": 100352, "hidden_size": 768, "num_hidden_layers": 32,
        "layer_types": ["attention" if index in (10, 13, 17, 27) else "mamba" for index in range(32)],
        "intermediate_size": 2048, "shared_intermediate_size": 2048, "num_local_experts": 0, "num_experts_per_tok": 0,
        "num_attention_heads": 12, "num_key_value_heads": 4, "position_embedding_type": "nope", "mamba_n_heads": 48,
        "mamba_d_head": 32, "mamba_d_state": 128, "mamba_n_groups": 1, "mamba_d_conv": 4, "mamba_expand": 2,
        "attention_multiplier": 0.015625, "embedding_multiplier": 12, "residual_multiplier": 0.246,
        "logits_scaling": 3, "tie_word_embeddings": True, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5,
    },
    "Qwen3.5-0.8B": QWEN | {
        "hidden_size": 1024, "num_hidden_layers": 24, "intermediate_size": 3584, "num_attention_heads": 8,
        "num_key_value_heads": 2, "linear_num_value_heads": 16,
    },
    "Qwen3.5-4B": QWEN | {
        "hidden_size": 2560, "num_hidden_layers": 32, "intermediate_size": 9216, "num_attention_heads": 16,
        "num_key_value_heads": 4, "linear_num_value_heads": 32,
    },
}  # fmt: skip
TIMED = ("granite-4.0-h-350m", "Qwen3.5-0.8B")  # of the others, only the memory is measured
PARTS = ("short", "long", "ik", "memory", "lora", "mamba2")
OURS = ("int8", "int4")
THEIRS = ("Q8_0", "Q4_0")
LONG_PROMPT = 4096
ROUNDS = 5
LORA_TOKENS = 512
LORA_TARGETS = r".*layers\.\d+\.\w+\.\w+_(proj(_\w+)?|linear)"
OUR_RUN = f"""
import sys, torch, read_twice
if sys.argv[1:]:
    model = read_twice.GatedSSMForCausalLM.from_pretrained(sys.argv[1])
    model.generate(torch.randint(1000, (1, {PROMPT})), max_new_tokens=8, min_new_tokens=8)
"""


def peak_mib(*command: Any) -> float:
    """The most resident memory that a process takes, with the pages of the files that it maps."""
    # Through a small process, since a child of this one would start from this one's peak.
    counter = "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL); "
    counter += "_, status, usage = os.wait4(child.pid, 0); print(usage.ru_maxrss); sys.exit(bool(status))"
    done = subprocess.run([sys.executable, "-c", counter, *map(str, command)], capture_output=True, env=environment())
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return int(done.stdout) / 1024


class Hybrid:
    """Writes and loads nothing until it is needed, so that a resumed run skips what it has measured."""

    def __init__(self, name: str, llama: LlamaCpp) -> None:
        self.name = name
        self.llama = llama
        self.models: dict[str, Any] = {}
        self.fastest: dict[tuple[str, int], Settings] = {}

    @cached_property
    def published(self) -> Path:
        """A folder in the family's own format, in bfloat16."""
        folder = self.llama.cache / self.name
        if not folder.exists():
            torch.manual_seed(0)
            config = GatedSSMConfig.from_dict(SHAPES[self.name] | {"eos_token_id": None})
            with staged(folder) as draft:
                export(AutoModelForCausalLM.from_config(config, dtype="bfloat16"), config.family, Path(draft))
        return folder

    def quantized(self, kind: str) -> Path:
        """The folder that the command writes. The peak of its memory is kept beside it."""
        folder = self.llama.cache / f"{self.name}-{kind}"
        if not folder.exists():
            flags = ["--quantize", kind, *(["--calibration", "none"] if kind == "int4" else [])]
            peak = peak_mib(sys.executable, "-m", "read_twice", "convert", self.published, folder, *flags)
            (folder / "peak_mib.json").write_text(json.dumps(peak))
        return folder

    def ours(self, kind: str) -> Any:
        if kind not in self.models:
            self.models[kind] = GatedSSMForCausalLM.from_pretrained(self.quantized(kind))
            timed_generate(self.models[kind], torch.zeros(1, 16, dtype=torch.long), 2)  # as llama.cpp warms up
        return self.models[kind]

    @cached_property
    def peer(self) -> Peer:
        if self.name not in TIMED:
            return Peer(self.llama, self.name, partial(self.llama.convert, self.published, kind="bf16"))
        peer = Peer(self.llama, self.name, partial(self.llama.convert, self.published))
        return peer.checked_against(GatedSSMForCausalLM.from_pretrained(self.published, dtype="float32"))

    def best_settings(self, kind: str) -> Settings:
        """Those with which llama.cpp reads a prompt fastest: first the micro-batch, then flash attention."""
        key = kind, torch.get_num_threads()
        if key not in self.fastest:
            times = {
                each: self.peer.time(kind, each, 1, PROMPT, 1).first for each in map(partial(Settings, "on"), UBATCHES)
            }
            without = min(times, key=times.get)._replace(flash_attention="off")
            times[without] = self.peer.time(kind, without, 1, PROMPT, 1).first
            self.fastest[key] = min(times, key=times.get)
        return self.fastest[key]

    def contenders(self, ours: tuple[str, ...], theirs: tuple[str, ...], prompt: int) -> dict[str, Any]:
        """Each reads a prompt and takes NEW_TOKENS steps. Our first token comes with the prompt, so it is one more."""
        settings = self.best_settings(THEIRS[-1])
        ids = torch.randint(SHAPES[self.name]["vocab_size"], (1, prompt))
        calls = {f"ours, {kind}": partial(timed_generate, self.ours(kind), ids, NEW_TOKENS + 1) for kind in ours}
        for kind in theirs:
            calls[f"llama.cpp, {kind}, {settings}"] = partial(self.peer.time, kind, settings, 1, prompt, NEW_TOKENS)
        return calls


def short_prompt(bench: Harness, hybrid: Hybrid) -> None:
    prefill = case(hybrid, "prefill", 1, PROMPT, PROMPT)
    decode = case(hybrid, "decode", 1, PROMPT, NEW_TOKENS)
    if bench.wants(**decode):
        calls = hybrid.contenders(OURS, THEIRS, PROMPT)
        times = in_turns(calls | {"memory alone": memory_alone(hybrid.ours("int8"), PROMPT)}, ROUNDS, budget=75)
        record(bench, [prefill], {name: times[name] for name in calls})
        record(bench, [None, decode], times)


def long_prompt(bench: Harness, hybrid: Hybrid) -> None:
    """Beside Q4_0, which is llama.cpp's fastest type in prefill."""
    if bench.wants(**(prefill := case(hybrid, "prefill", 1, LONG_PROMPT, LONG_PROMPT))):
        record(bench, [prefill], in_turns(hybrid.contenders(("int8",), THEIRS[-1:], LONG_PROMPT), ROUNDS, budget=0))


def beside_ik(bench: Harness, hybrid: Hybrid) -> None:
    """ik_llama.cpp has no Mamba-2 hybrid."""
    decode = case(hybrid, "decode beside ik_llama.cpp", 1, PROMPT, NEW_TOKENS)
    if "Qwen" not in hybrid.name or not bench.wants(**decode):
        return
    ik = IkLlamaCpp(hybrid.llama.cache)
    found = ik.first_logits(hybrid.peer.file("F32"), 20)
    exact = GatedSSMForCausalLM.from_pretrained(hybrid.published, dtype="float32")
    require_agreement("ik_llama.cpp", found, exact(torch.arange(20)[None]).logits[0, -1, : len(found)], 1e-2)
    del exact
    ids = torch.arange(PROMPT)[None]
    calls = {f"ours, {kind}": partial(timed_generate, hybrid.ours(kind), ids, NEW_TOKENS + 1) for kind in OURS}
    calls |= {f"ik_llama.cpp, {kind}": partial(ik.time, hybrid.peer.file(kind), PROMPT, NEW_TOKENS) for kind in THEIRS}
    prefill = case(hybrid, "prefill beside ik_llama.cpp", 1, PROMPT, PROMPT)
    record(bench, [prefill, decode], in_turns(calls, ROUNDS, budget=45))


def memory(hybrid: Hybrid) -> None:
    """Each is a process of its own, which reads a prompt and writes eight tokens."""
    folder = hybrid.quantized("int8")
    peaks = {
        "ours": peak_mib(sys.executable, "-c", OUR_RUN, folder),
        "Python and its imports": peak_mib(sys.executable, "-c", OUR_RUN),
        "llama.cpp": peak_mib(*hybrid.peer.timing_command("Q8_0", Settings("on", max(UBATCHES)), 1, PROMPT, 8)),
        "converting": json.loads((folder / "peak_mib.json").read_text()),
        "the source's files": sum(map(os.path.getsize, hybrid.published.iterdir())) / 2**20,
    }
    print(f"{hybrid.name}, peak MiB in int8:", *(f"{name} {peak:,.0f}" for name, peak in peaks.items()), sep=" | ")


def lora_step(model: Any, ids: torch.Tensor) -> torch.Tensor:
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    model.zero_grad()
    return loss.detach()


def lora(bench: Harness, hybrid: Hybrid) -> None:
    if not bench.wants(**case(hybrid, "LoRA step", 1, LORA_TOKENS, LORA_TOKENS)):
        return
    chunks = {"mamba_chunk_size": 64} if "granite" in hybrid.name else {}  # its best on a CPU
    models = {
        "ours": GatedSSMForCausalLM.from_pretrained(hybrid.published, dtype="float32"),
        "transformers": AutoModelForCausalLM.from_pretrained(hybrid.published, dtype="float32", **chunks),
    }
    config = partial(LoraConfig, r=16, target_modules=LORA_TARGETS)
    models = {name: get_peft_model(model, config()).train() for name, model in models.items()}
    ids = torch.randint(SHAPES[hybrid.name]["vocab_size"], (1, LORA_TOKENS))
    require_agreement("transformers' loss", *(lora_step(model, ids[:, :8]) for model in models.values()), 1e-4)
    bench.compare({name: partial(lora_step, model, ids) for name, model in models.items()}, rounds=1, budget=20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON lines file, which is only ever appended to")
    parser.add_argument("--cache", type=Path, required=True, help="keeps the models, and a build of llama.cpp")
    parser.add_argument("--llama-cpp", type=Path, metavar="PREFIX", help="a build from build_llama_cpp.py")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    args = parser.parse_args()
    logging.set_verbosity_error()
    args.cache.mkdir(parents=True, exist_ok=True)
    bench = Harness(args.results, torch.device("cpu"))
    llama = LlamaCpp(args.llama_cpp or build(args.cache / "llama.cpp"), args.cache)
    bench.machine["llama.cpp"] = " ".join(llama.features)
    timings = {"short": short_prompt, "long": long_prompt, "ik": beside_ik, "lora": lora}
    for threads in args.threads if "mamba2" in args.parts else ():  # which has no attention, for comparison
        torch.set_num_threads(threads)
        with torch.no_grad():
            prefill_and_decode(bench, Mamba(llama))
    for name in args.models:
        hybrid = Hybrid(name, llama)
        for threads in args.threads if name in TIMED else ():
            torch.set_num_threads(threads)
            for part in (part for part in args.parts if part in timings):
                with torch.set_grad_enabled(part == "lora"):
                    timings[part](bench, hybrid)
        if "memory" in args.parts:
            with torch.no_grad():
                memory(hybrid)


if __name__ == "__main__":
    main()
