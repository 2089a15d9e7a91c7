"""Tokens a second for one client and for eight, through `read-twice serve` and through llama.cpp's `llama-server`.

python -m benchmarks.speed.server_clients MODEL TEACHER LLAMA_CPP_FOLDER

Both servers are up throughout, and take turns. build_llama_cpp.py makes the folder.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.gguf_files import write_gguf
from benchmarks.speed.server import served

CLIENTS, NEW_TOKENS = 8, 128
TOPICS = "rivers bridges owls bread glaciers violins chess tides".split()  # noqa: SIM905
NEVER_ENDS = {"ours": {"generation_config": {"min_new_tokens": NEW_TOKENS}}, "llama.cpp": {"ignore_eos": True}}


def tokens_a_second(client: openai.OpenAI, name: str, model: str, clients: int) -> float:
    def ask(topic: str) -> int:
        messages = [{"role": "user", "content": f"Write an essay about {topic}."}]
        options = {"max_tokens": NEW_TOKENS, "temperature": 0, "stream_options": {"include_usage": True}}
        stream = client.chat.completions.create(
            model=model, messages=messages, stream=True, extra_body=NEVER_ENDS[name], **options
        )
        return list(stream)[-1].usage.completion_tokens

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        written = sum(pool.map(ask, TOPICS[:clients]))
    return written / (time.perf_counter() - start)


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("teacher")
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rates = {(name, clients): list[float]() for name in NEVER_ENDS for clients in (1, CLIENTS)}
    with tempfile.TemporaryDirectory() as folder:
        whole, quantised = Path(folder, "f32.gguf"), Path(folder, "q8.gguf")
        write_gguf(
            AutoModelForCausalLM.from_pretrained(args.teacher), whole, AutoTokenizer.from_pretrained(args.teacher)
        )
        subprocess.run(
            [args.llama_cpp / "bin/llama-quantize", whole, quantised, "Q8_0"], check=True, capture_output=True
        )
        flags = (
            f"--parallel {CLIENTS} --ctx-size {512 * CLIENTS} --threads {torch.get_num_threads()} --log-disable --model"
        )
        with (
            served(args.model) as ours,
            served(str(quantised), [str(args.llama_cpp / "bin/llama-server"), *flags.split()]) as peer,
        ):
            for _ in range(1 + args.rounds):  # the first warms up
                for (name, clients), own in rates.items():
                    own.append(tokens_a_second(ours if name == "ours" else peer, name, args.model, clients))
    for (name, clients), own in rates.items():
        print(f"{name}, {clients} at once: {spread(own[1:], 0)} tokens a second")
    for first, second in ((("ours", CLIENTS), ("ours", 1)), *((("ours", n), ("llama.cpp", n)) for n in (1, CLIENTS))):
        ratios = [a / b for a, b in zip(rates[first][1:], rates[second][1:], strict=True)]
        print(f"{first} over {second}: {spread(ratios, 2)}")


if __name__ == "__main__":
    main()
