"""Peak memory of `generate` for a random-weight model of the published 360M shape, one process for each length.

python -m benchmarks.speed.memory TEXT_FILE [--lengths 4096 32768]
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from transformers import AutoTokenizer

from read_twice import JRTConfig, JRTForCausalLM
from read_twice.kernels.prefix_attention.op import PREFIX_ATTENTION


def measure(ids: list[int]) -> tuple[float, float]:
    torch.manual_seed(0)
    with torch.device("meta"):
        model = JRTForCausalLM(JRTConfig())
    model.to_empty(device="cpu").tie_weights()  # without a second embedding table ever being touched
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.dim() == 1), std=0.02)
    start = time.perf_counter()
    model.eval().generate(torch.tensor([ids]), max_new_tokens=4)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 32768])
    args = parser.parse_args()
    text = args.text.read_text("utf-8-sig")[: 8 * max(args.lengths)]
    ids = AutoTokenizer.from_pretrained("openai-community/gpt2").encode(text, verbose=False)
    if len(ids) < max(args.lengths):
        parser.error(f"{args.text} has only {len(ids)} tokens")
    print(f"back end: {PREFIX_ATTENTION.choose(torch.device('cpu'))[0]}, {torch.get_num_threads()} threads")
    for length in args.lengths:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak, seconds = pool.submit(measure, ids[:length]).result()
        print(f"{length} tokens: peak {peak:.0f} MiB, {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
