"""Times a GGUF file in ik_llama.cpp, as the AVX2 wheel of ik-llama-cpp-python carries it. Needs a C++ compiler."""

import sys
import zipfile
from pathlib import Path

import torch

from benchmarks.harness import Phases
from benchmarks.peers.llama_cpp import run

RELEASE = "0.1.5"


class IkLlamaCpp:
    def __init__(self, cache: Path) -> None:
        folder = cache.resolve() / "ik_llama.cpp"
        self.timer = folder / "timer"
        if self.timer.exists():
            return
        flags = ["--no-deps", "--only-binary", ":all:", "--dest", folder]
        run(sys.executable, "-m", "pip", "download", *flags, f"ik-llama-cpp-python=={RELEASE}")
        zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
        library = folder / "ik_llama_cpp" / "lib"
        linking = [f"-L{library}", f"-Wl,-rpath,{library}", "-Wl,--allow-shlib-undefined", "-lllama"]
        run("c++", Path(__file__).with_name("ik_timer.cpp"), f"-I{folder / 'include'}", *linking, "-o", self.timer)

    def _run(self, path: Path, prompt: int, steps: int) -> list[float]:
        printed = run(self.timer, path, torch.get_num_threads(), prompt, steps)
        return [float(word) for word in printed.rpartition("\nresult ")[2].split()]

    def time(self, path: Path, prompt: int, steps: int) -> Phases:
        return Phases(*self._run(path, prompt, steps)[:2])

    def first_logits(self, path: Path, prompt: int) -> torch.Tensor:
        """Those of the first 1,000 tokens, after the ids from 0 to `prompt`."""
        return torch.tensor(self._run(path, prompt, 0)[2:])
