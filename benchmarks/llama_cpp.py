"""Runs the same Mamba-2 weights in llama.cpp. Needs the `gguf` package and a C++ compiler."""

import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import Reported

KINDS = ("F32", "F16", "BF16")


class LlamaCpp:
    def __init__(self, prefix: Path, model: Any, folder: Path) -> None:
        """`prefix` holds bin/llama-bench, include/ and lib/."""
        self.prefix, self.folder = prefix, folder
        for kind in KINDS:
            _write_gguf(model, folder / f"{kind}.gguf", kind)

    def logits(self, ids: list[int]) -> torch.Tensor:
        program, library = self.folder / "logits", self.prefix / "lib"
        flags = [f"-I{self.prefix / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}", "-lllama", "-o", program]
        source = Path(__file__).with_name("llama_logits.cpp")
        subprocess.run(["c++", source, *flags, "-Wl,--allow-shlib-undefined"], check=True)
        printed = subprocess.run([program, self.folder / "F32.gguf", *map(str, ids)], check=True, capture_output=True)
        return torch.tensor([float(value) for value in printed.stdout.split()])

    def time(self, kind: str, batch: int, prompt: int, new: int) -> Reported:
        """Reading `prompt` tokens or writing `new` ones, whichever is not zero."""
        if batch == 1:
            flags = ["-p", prompt, "-n", new, "-r", 1, "-o", "json", *["--no-warmup"] * bool(prompt)]
            return Reported(json.loads(self._run("llama-bench", kind, flags))[0]["avg_ns"] / 1e9)
        flags = ["-npp", prompt or 1, "-ntg", new or 1, "-npl", batch, "-c", 4096, "--output-format", "jsonl"]
        return Reported(json.loads(self._run("llama-batched-bench", kind, flags))["t_pp" if prompt else "t_tg"])

    def _run(self, program: str, kind: str, flags: list[Any]) -> bytes:
        command = [self.prefix / "bin" / program, "-m", self.folder / f"{kind}.gguf", "-t", torch.get_num_threads()]
        return subprocess.run([str(part) for part in (*command, *flags)], check=True, capture_output=True).stdout


def _write_gguf(model: Any, path: Path, kind: str) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "mamba2")
    settings = {
        "context_length": 2**20, "embedding_length": config.hidden_size, "block_count": config.num_hidden_layers,
        "feed_forward_length": 0, "head_count": config.num_heads, "layer_norm_rms_eps": config.layer_norm_epsilon,
        "vocab_size": config.vocab_size, "tokenizer_model": "none", "ssm_conv_kernel": config.conv_kernel,
        "ssm_inner_size": config.expand * config.hidden_size, "ssm_state_size": config.state_size,
        "ssm_time_step_rank": config.num_heads, "ssm_group_count": config.n_groups,
    }  # fmt: skip
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)

    def add(name: str, tensor: torch.Tensor, stored: str = "F32") -> None:
        dtype = gguf.GGMLQuantizationType[stored]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(tensor.detach().numpy()), dtype), raw_dtype=dtype)

    add("token_embd.weight", model.model.embed_tokens.weight, kind)
    add("output_norm.weight", model.model.norm.weight)
    for index, block in enumerate(model.model.layers):
        mixer, name = block.mixer, f"blk.{index}"
        add(f"{name}.attn_norm.weight", block.norm.weight)
        add(f"{name}.ssm_in.weight", mixer.in_proj.weight, kind)
        add(f"{name}.ssm_conv1d.weight", mixer.conv1d.weight[:, 0])
        add(f"{name}.ssm_conv1d.bias", mixer.conv1d.bias)
        add(f"{name}.ssm_dt.bias", mixer.gate_bias.dt_bias)
        add(f"{name}.ssm_a", -mixer.gate_bias.A_log.exp()[:, None])
        add(f"{name}.ssm_d", mixer.D[:, None])
        add(f"{name}.ssm_norm.weight", mixer.norm.weight.view(config.n_groups, -1))
        add(f"{name}.ssm_out.weight", mixer.out_proj.weight, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
