"""Measures every case that RESULTS does not hold yet. Needs Linux. `report.py` turns RESULTS into tables and plots."""

import argparse
import tempfile
from pathlib import Path

import torch
from harness import Harness
from operators import mamba_scan, prefix_attention
from whole_models import NEW_TOKENS, Models

SUITES = ("operators", "models", "lengths")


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
    parser.add_argument("--llama-cpp", type=Path, metavar="PREFIX", help="where llama.cpp is installed")
    args = parser.parse_args()
    torch.manual_seed(0)
    bench = Harness(args.results, args.device)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        models = Models(bench, args.llama_cpp, Path(scratch))
        for suite in args.suites:
            if bench.on_gpu:
                on_gpu(bench, models, suite)
            for threads in [] if bench.on_gpu else args.threads:
                on_cpu(bench, models, suite, threads)


if __name__ == "__main__":
    main()
