"""Measures every case that RESULTS does not hold yet. Needs Linux. `report.py` turns RESULTS into tables and plots."""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.harness import Harness
from benchmarks.peers.build_llama_cpp import build
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.speed import beside_llama_cpp
from benchmarks.speed.operators import mamba_scan, prefix_attention
from benchmarks.speed.subjects import LargeSmolLM2, Mamba, MediumSmolLM2, SmolLM2, Subject
from benchmarks.speed.whole_models import NEW_TOKENS, Models

SUITES = ("operators", "models", "lengths", "quantized")


def against_llama_cpp(bench: Harness, subject: Subject, thread_counts: list[int]) -> None:
    for threads in thread_counts:
        torch.set_num_threads(threads)
        beside_llama_cpp.prefill_and_decode(bench, subject)
        if subject.is_large:
            continue
        beside_llama_cpp.batch_decode(bench, subject)
        if isinstance(subject, SmolLM2):
            beside_llama_cpp.decode_in_long_context(bench, subject)
    if 2 in thread_counts and not subject.is_large:
        beside_llama_cpp.beside_a_neighbour(bench, subject)


def on_cpu(bench: Harness, models: Models, suite: str, threads: int) -> None:
    torch.set_num_threads(threads)
    if suite == "operators":
        for batch, length in ((1, 2048), (1, 8192), (8, 1024)):
            prefix_attention(bench, batch, length)
        for batch, length in ((1, 2048), (8, 256)):
            mamba_scan(bench, batch, length)
    if suite == "models":
        for batch in (1, 8):
            models.mamba_decode(batch)
            models.mamba_prefill(batch, 2048 if batch == 1 else 128)
            models.jrt_beside_its_linears(batch, 1, NEW_TOKENS // 2)
            models.jrt_beside_its_linears(batch, 1024 // batch, 1)
        models.training_step(1, 1024)
    if suite == "lengths" and threads == 2:
        for length in (512, 3277, 32768):
            prefix_attention(bench, 1, length)
        for length in (256, 1024, 3277, 8192, 32768):
            models.end_to_end(length, twice=length <= 8192, transformer=length <= 8192)


def on_gpu(bench: Harness, models: Models, suite: str) -> None:
    if suite == "operators":
        for operator in (prefix_attention, mamba_scan):
            for batch, length in ((16, 2048), (16, 8192), (16, 32768), (1, 32768)):
                operator(bench, batch, length)
            operator(bench, 16, 2048, backward=True)
    if suite == "models":
        for batch in (1, 8):
            models.mamba_decode(batch)
            models.mamba_prefill(batch, 2048)
        models.training_step(1, 1024)
    if suite == "lengths":
        for length in (1024, 8192, 32768):
            models.end_to_end(length, twice=True, transformer=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON lines file, which is only ever appended to")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--llama-cpp", type=Path, metavar="PREFIX", help="a build of llama.cpp (default: build one)")
    parser.add_argument(
        "--cache", type=Path, metavar="DIR", help="keeps that build, the converted model and GGUF files for a rerun"
    )
    args = parser.parse_args()
    torch.manual_seed(0)
    bench = Harness(args.results, args.device)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        cache, llama = args.cache or Path(scratch), None
        if not bench.on_gpu and {"models", "quantized"} & set(args.suites):
            if find_spec("gguf") is None:
                parser.error("writing llama.cpp's model files needs `pip install gguf`")
            cache.mkdir(parents=True, exist_ok=True)
            llama = LlamaCpp(args.llama_cpp or build(cache / "llama.cpp"), cache)
            bench.machine["llama.cpp"] = " ".join(llama.features)
        models = Models(bench, llama)
        for suite in args.suites:
            if bench.on_gpu:
                on_gpu(bench, models, suite)
            elif suite == "quantized":
                for subject in (Mamba, SmolLM2, MediumSmolLM2, LargeSmolLM2):
                    against_llama_cpp(bench, subject(llama), args.threads)
            else:
                for threads in args.threads:
                    on_cpu(bench, models, suite, threads)


if __name__ == "__main__":
    main()
