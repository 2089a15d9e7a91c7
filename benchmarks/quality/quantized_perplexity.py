"""What narrow numbers cost in perplexity, on the start of a text that is scored in independent blocks."""

import argparse
import gzip
import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.gguf_files import write_gguf
from benchmarks.peers.llama_cpp import run
from read_twice.cli.options import positive
from read_twice.conversion.quantize import quantize, written_samples


@torch.no_grad()
def perplexity(model: Any, blocks: list[torch.Tensor]) -> float:
    """The second half of each block is scored, as llama.cpp does."""
    total = 0.0
    for block in blocks:
        logits = model(block[None], use_cache=False, logits_to_keep=len(block) // 2).logits[0, :-1]
        total += float(F.cross_entropy(logits.float(), block[-len(logits) :]))
    return math.exp(total / len(blocks))


def in_llama_cpp(prefix: Path, teacher: str, text: str, blocks: list[torch.Tensor]) -> float:
    """The perplexity of its Q4_0, made as `llama-quantize` does by default."""
    with tempfile.TemporaryDirectory() as folder:
        whole, small, page = (Path(folder, name) for name in ("whole.gguf", "small.gguf", "text.txt"))
        original = AutoModelForCausalLM.from_pretrained(teacher, dtype="float32")
        write_gguf(original, whole, AutoTokenizer.from_pretrained(teacher))
        run(prefix / "bin" / "llama-quantize", whole, small, "Q4_0")
        page.write_text(text, "utf-8")
        flags = ["-m", small, "-f", page, "-c", len(blocks[0]), "--chunks", len(blocks), "-t", torch.get_num_threads()]
        done = subprocess.run([prefix / "bin" / "llama-perplexity", *map(str, flags)], capture_output=True, text=True)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or hub id of one of our causal models, unquantised")
    parser.add_argument("text", type=Path, help="a UTF-8 file, which may be gzipped")
    parser.add_argument("--tokens", type=positive, default=8192, metavar="N", help="default: 8192")
    parser.add_argument("--block", type=positive, default=512, metavar="N", help="default: 512")
    parser.add_argument("--llama-cpp", nargs=2, metavar=("PREFIX", "TEACHER"), help="also score the teacher's Q4_0")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="saves the calibrated model")
    args = parser.parse_args()
    if args.block < 4 or args.tokens % args.block:
        parser.error("--block must be at least 4, and divide --tokens")
    with (gzip.open if args.text.suffix == ".gz" else open)(args.text, "rt", encoding="utf-8-sig") as file:
        text, tokenizer = file.read(), AutoTokenizer.from_pretrained(args.model)
    if len(ids := tokenizer.encode(text, add_special_tokens=False, verbose=False)) < args.tokens:
        parser.error(f"{args.text} has only {len(ids)} tokens")
    blocks = list(torch.tensor(ids[: args.tokens]).split(args.block))
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    exact = perplexity(model, blocks)
    print(f"| Weights | Perplexity | Over float32 |\n|---|--:|--:|\n| float32 | {exact:.3f} | |", flush=True)

    def report(name: str, found: float) -> None:
        print(f"| {name} | {found:.3f} | {found / exact - 1:+.2%} |", flush=True)

    report("int8", perplexity(in_bytes := quantize(model, "int8"), blocks))
    if "full_attention" in model.config.layer_types:
        narrow = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32", window_dtype="bfloat16")
        report("int8, 16-bit window", perplexity(quantize(narrow, "int8"), blocks))
    report("int4, not calibrated", perplexity(quantize(model, "int4"), blocks))
    report("int4", perplexity(calibrated := quantize(model, "int4", written_samples(in_bytes)), blocks))
    if args.keep:
        for part in (calibrated, tokenizer):
            part.save_pretrained(args.keep)
    if args.llama_cpp:
        report("llama.cpp's Q4_0", in_llama_cpp(Path(args.llama_cpp[0]), args.llama_cpp[1], text, blocks))


if __name__ == "__main__":
    main()
