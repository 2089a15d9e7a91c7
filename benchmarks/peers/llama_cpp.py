"""Checks a build of llama.cpp, and times a model in it with its own programs. Needs a C++ compiler."""

import json
import os
import re
import subprocess
import sys
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.harness import Phases, require_agreement
from benchmarks.peers.gguf_files import write_gguf

VECTORS = {
    "avx": "AVX", "avx2": "AVX2", "fma": "FMA", "f16c": "F16C", "avx_vnni": "AVX_VNNI", "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI", "avx512_bf16": "AVX512_BF16", "amx_int8": "AMX_INT8",
    "asimd": "NEON", "asimddp": "DOTPROD", "i8mm": "MATMUL_INT8",
}  # fmt: skip
UBATCHES, TUNING_TOKENS = (512, 256, 128), 512
ATTEMPTS = 10


class Settings(NamedTuple):
    flash_attention: str
    ubatch: int

    def __str__(self) -> str:
        return f"-fa {self.flash_attention} -ub {self.ubatch}"


def missing_vectors(features: Sequence[str], cpuinfo: str) -> list[str]:
    """The vector instructions that Linux lists for the processor and that llama.cpp does not report."""
    flags = set(cpuinfo.split())
    return [name for flag, name in VECTORS.items() if flag in flags and name not in features]


def environment() -> dict[str, str]:
    """Settings of OpenMP that were meant for torch must not reach llama.cpp, which uses it too."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "KMP_"))}


def run(*command: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", env=environment())
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


class LlamaCpp:
    def __init__(self, prefix: Path, cache: Path) -> None:
        """`prefix` holds bin/, include/ and lib/. Model files are kept in `cache`."""
        self.programs, self.cache, self.probe = prefix / "bin", cache, cache.resolve() / "llama_probe"
        self.converter = next(prefix.glob("source/*/vendor/llama.cpp/convert_hf_to_gguf.py"), None)
        library, source = prefix.resolve() / "lib", Path(__file__).with_name("llama_probe.cpp")
        flags = [f"-I{prefix / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}", "-Wl,--allow-shlib-undefined"]
        run("c++", source, *flags, "-lllama", "-o", self.probe)
        self.features = re.findall(r"(\w+) = 1\b", run(self.probe))
        if missing := missing_vectors(self.features, Path("/proc/cpuinfo").read_text()):
            raise SystemExit(
                f"The llama.cpp in {prefix} was built without this processor's {', '.join(missing)}, so it is not a "
                "fair peer. Build one with benchmarks/peers/build_llama_cpp.py and a compiler that knows the processor."
            )

    def convert(self, folder: Path, path: Path, kind: str = "f32") -> Path:
        """Writes an exported model, which needs no tokenizer, as a GGUF file by llama.cpp's own converter."""
        if self.converter is None:
            raise SystemExit(
                "The converter is in llama.cpp's source. Build it with benchmarks/peers/build_llama_cpp.py."
            )
        is_qwen = json.loads((folder / "config.json").read_text())["model_type"].startswith("qwen")
        script = Path(__file__).with_name("convert_without_vocabulary.py")
        run(
            sys.executable,
            script,
            self.converter,
            folder,
            "--outfile",
            path,
            "--outtype",
            kind,
            *["--no-mtp"] * is_qwen,
        )
        return path

    def logits(self, path: Path, ids: torch.Tensor) -> torch.Tensor:
        """After these tokens."""
        return torch.tensor([float(value) for value in run(self.probe, path, *ids.flatten().tolist()).split()])


class Peer:
    """One model in llama.cpp, at torch's number of threads."""

    def __init__(self, llama: LlamaCpp, name: str, write: Callable[[Path], Any], attends: bool = True) -> None:
        """`write` makes a GGUF file of unquantised weights, unless the cache has one under this name."""
        self.llama = llama
        self.programs = llama.programs
        self.stem = llama.cache / name
        self.attends = attends
        self.ubatches = {}
        if not self._path("F32").exists():
            write(self._path("unfinished"))
            self._path("unfinished").rename(self._path("F32"))

    @classmethod
    def of(cls, llama: LlamaCpp, original: Any) -> "Peer":
        """For a Mamba-2 or a Llama that has the weights to run."""
        checksum = 0
        for weight in original.parameters():
            checksum = zlib.crc32(weight.detach().contiguous().numpy(), checksum)
        kind = original.config.model_type
        return cls(llama, f"{kind}-{checksum:08x}", partial(write_gguf, original), attends=kind == "llama")

    def checked_against(self, ours: Any) -> "Peer":
        """Requires that `ours` gives the same logits as the weights do in F32."""
        ids = torch.randint(ours.config.vocab_size, (1, 20))
        require_agreement("llama.cpp", self.llama.logits(self._path("F32"), ids), ours(ids).logits[0, -1], 1e-2)
        return self

    def _path(self, kind: str) -> Path:
        return Path(f"{self.stem}-{kind}.gguf")

    def file(self, kind: str) -> Path:
        if not self._path(kind).exists():
            run(self.programs / "llama-quantize", self._path("F32"), self._path("unfinished"), kind)
            self._path("unfinished").rename(self._path(kind))
        return self._path(kind)

    def settings(self, tokens: int = TUNING_TOKENS) -> list[Settings]:
        """Those worth a turn: flash attention on and off, at the ubatch size with which Q8_0 reads a prompt fastest."""
        modes, threads = ("on", "off") if self.attends else ("off",), torch.get_num_threads()
        if tokens <= min(UBATCHES):  # every size reads them at once
            return [Settings(mode, min(UBATCHES)) for mode in modes]
        if threads not in self.ubatches:
            times = {size: self.time("Q8_0", Settings(modes[0], size), 1, TUNING_TOKENS, 1) for size in UBATCHES}
            self.ubatches[threads] = min(times, key=lambda size: times[size].first)
        return [Settings(mode, self.ubatches[threads]) for mode in modes]

    def time(self, kind: str, settings: Settings, batch: int, prompt: int, steps: int) -> Phases:
        """Reading `prompt` tokens in each row, and then `steps` steps of decoding."""
        command = self.timing_command(kind, settings, batch, prompt, steps)
        for _ in range(ATTEMPTS):  # it prints from a thread that it does not wait for, so its result is sometimes lost
            if printed := re.search(r"\{.*\}", run(*command)):
                row = json.loads(printed[0])
                return Phases(row["t_pp"], row["t_tg"])
        raise SystemExit(f"llama-batched-bench printed no result in {ATTEMPTS} runs.")

    def timing_command(self, kind: str, settings: Settings, batch: int, prompt: int, steps: int) -> list[Any]:
        sizes = ["-npp", prompt, "-ntg", steps, "-npl", batch, "-c", batch * max(prompt + steps, 256)]
        command = self._command("llama-batched-bench", kind, settings, [torch.get_num_threads()])
        return [*command, *sizes, "--output-format", "jsonl"]

    def decode_at_depth(self, kind: str, settings: Settings, depth: int, steps: int, rounds: int) -> list[float]:
        """The seconds of each round of `steps` steps. llama-bench reads the `depth` tokens before them only once."""
        command = self._command("llama-bench", kind, settings, [torch.get_num_threads()])
        (row,) = json.loads(run(*command, "-d", depth, "-p", 0, "-n", steps, "-r", rounds, "-o", "json"))
        return [sample / 1e9 for sample in row["samples_ns"]]

    def _command(self, program: str, kind: str, settings: Settings, threads: list[int]) -> list[str]:
        start = [str(self.programs / program), "-m", str(self.file(kind)), "-t", ",".join(map(str, threads))]
        return start + str(settings).split()
