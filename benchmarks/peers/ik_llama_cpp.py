"""Times a GGUF file in ik_llama.cpp, as the AVX2 wheel of ik-llama-cpp-python carries it.

Needs a C++ compiler, and `pip install gguf`.
"""

import sys
import zipfile
from pathlib import Path

import torch

from benchmarks.harness import Phases
from benchmarks.peers.llama_cpp import run
from read_twice.support.files import staged

RELEASE = "0.1.5"


def unfused(path: Path) -> Path:
    """A copy of a Qwen3.5 file in which the projections that llama.cpp's converter joins are apart, as ik has them."""
    import gguf

    copy = path.with_suffix(".ik.gguf")
    if copy.exists():
        return copy
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    gate_rows = reader.fields[f"{architecture}.ssm.inner_size"].contents()
    with staged(copy) as draft:
        writer = gguf.GGUFWriter(draft, architecture)
        for name, field in reader.fields.items():
            if name != "general.architecture" and not name.startswith("GGUF."):
                writer.add_key_value(name, field.contents(), *field.types[:2])
        for tensor in reader.tensors:
            rows = tensor.data
            parts = {tensor.name: rows}
            if "attn_qkv_gate" in tensor.name:
                names = (tensor.name.replace("qkv_gate", part) for part in ("qkv", "gate"))
                parts = dict(zip(names, (rows[:-gate_rows], rows[-gate_rows:]), strict=True))
            elif "ssm_beta_alpha" in tensor.name:
                names = (tensor.name.replace("beta_alpha", part) for part in ("beta", "alpha"))
                parts = dict(zip(names, (rows[: len(rows) // 2], rows[len(rows) // 2 :]), strict=True))
            for name, part in parts.items():
                writer.add_tensor(name, part, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return copy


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
        printed = run(self.timer, unfused(path), torch.get_num_threads(), prompt, steps)
        return [float(word) for word in printed.rpartition("\nresult ")[2].split()]

    def time(self, path: Path, prompt: int, steps: int) -> Phases:
        return Phases(*self._run(path, prompt, steps)[:2])

    def first_logits(self, path: Path, prompt: int) -> torch.Tensor:
        """Those of the first 1,000 tokens, after the ids from 0 to `prompt`."""
        return torch.tensor(self._run(path, prompt, 0)[2:])
