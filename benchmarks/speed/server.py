"""The time of a second question about a document beside that of the first, through `read-twice serve`.

python -m benchmarks.speed.server TEXT_FILE MODEL [MODEL ...]

Each model gets a server of its own on this machine, and the `openai` client times whole streamed requests. Every round
has a new document, so its first question is a miss. `mamba2-130m` stands for that shape with random weights.
"""

import argparse
import base64
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import openai
import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from read_twice import GatedSSMConfig, GatedSSMForCausalLM

QUESTIONS = "When was the film released?", "Who wrote the play?", "Where was he born?"
Content = str | list[dict]
RANDOM_MODEL, ITS_TOKENIZER = "mamba2-130m", "HuggingFaceTB/SmolLM2-135M-Instruct"


class Timed(NamedTuple):
    text: str
    first_token: float  # seconds
    whole: float
    prompt_tokens: int
    cached_tokens: int


def save_random_model(folder: str) -> str:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(ITS_TOKENIZER)
    config = GatedSSMConfig(eos_token_id=tokenizer.eos_token_id, unpadded_vocab_size=len(tokenizer))
    GatedSSMForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@contextmanager
def served(
    model: str, program: Sequence[str] = (sys.executable, "-m", "read_twice", "serve")
) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen([*program, model, "--port", str(port)], stdout=subprocess.DEVNULL)
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", http_client=direct, max_retries=0)
    try:
        while not is_up(client):
            if server.poll() is not None:
                raise SystemExit(f"The server of {model} did not start.")
            time.sleep(0.2)
        yield client
    finally:
        server.terminate()
        server.wait()


def is_up(client: openai.OpenAI) -> bool:
    try:
        return bool(client.models.list().data)
    except openai.APIError:
        return False


def about(document: str, question: str, as_file: bool) -> Content:
    """A message's content. The server selects from a file, and reads all of a text."""
    if not as_file:
        return f"{document}\n\n{question}"
    file = {"filename": "document.txt", "file_data": base64.b64encode(document.encode()).decode()}
    return [{"type": "file", "file": file}, {"type": "text", "text": question}]


def ask(client: openai.OpenAI, model: str, turns: list[Content], new_tokens: int) -> Timed:
    """Every answer has `new_tokens`, so that no model gains by stopping early."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    length = {"max_tokens": new_tokens, "extra_body": {"generation_config": {"min_new_tokens": new_tokens}}}
    if not isinstance(turns[0], str):  # every question is answered, and from passages
        length["extra_body"] |= {"decline": False, "whole": False}
    start, times, text = time.perf_counter(), [], ""
    for chunk in client.chat.completions.create(model=model, messages=messages, temperature=0, stream=True, **length):
        if part := chunk.choices[0].delta.content:
            times.append(time.perf_counter() - start)
            text += part
    whole, usage = time.perf_counter() - start, chunk.usage
    return Timed(text, min(times, default=whole), whole, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)


def documents(tokenizer: PreTrainedTokenizerBase, text: str, length: int, count: int) -> list[str]:
    ids = tokenizer.encode(text[: 8 * length * count], add_special_tokens=False, verbose=False)
    if len(ids) < length * count:
        raise SystemExit(f"The text has fewer than {length * count:,} tokens.")
    return [tokenizer.decode(ids[start : start + length]).strip() for start in range(0, length * count, length)]


def measure(model: str, text: str, args: argparse.Namespace) -> dict[str, list[Timed]]:
    rounds = []
    with served(model) as client:
        for warm_up in (text[-3000:], text[-6000:-3000]):
            ask(client, model, [about(warm_up, QUESTIONS[0], args.as_file)], 2)
        for document in documents(AutoTokenizer.from_pretrained(model), text, args.tokens, args.rounds):
            opening = about(document, QUESTIONS[0], args.as_file)
            first = ask(client, model, [opening], args.new_tokens)
            second = ask(client, model, [about(document, QUESTIONS[1], args.as_file)], args.new_tokens)
            follow_up = ask(client, model, [opening, first.text, QUESTIONS[2]], args.new_tokens)
            if ask(client, model, [opening], args.new_tokens).text != first.text:
                raise SystemExit("A hit changed an answer.")
            rounds.append((first, second, follow_up))
    return dict(
        zip(("first question", "second question", "follow-up"), map(list, zip(*rounds, strict=True)), strict=True)
    )


def report(results: dict[str, list[Timed]]) -> None:
    """Medians over the rounds. A ratio is to the first question of the same round."""
    for name, runs in results.items():
        columns = []
        for field in ("first_token", "whole"):
            seconds = [getattr(run, field) for run in runs]
            ratios = [
                own / getattr(first, field) for own, first in zip(seconds, results["first question"], strict=True)
            ]
            spread = f"{statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}"
            columns.append(f"{field.replace('_', ' ')} {statistics.median(seconds):.2f} s ({spread})")
        cached, prompt = (
            statistics.median(getattr(run, f) for run in runs) for f in ("cached_tokens", "prompt_tokens")
        )
        print(f"  {name}: {cached:,.0f} of {prompt:,.0f} tokens reused", *columns, sep="; ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tokens", type=int, default=8192, help="of each document")
    parser.add_argument("--new-tokens", type=int, default=32, help="of each answer")
    parser.add_argument("--as-file", action="store_true", help="send each document as a `file` part")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    text = args.text.read_text("utf-8-sig")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            results = measure(save_random_model(folder) if name == RANDOM_MODEL else name, text, args)
        print(f"{name}, {torch.get_num_threads()} threads, {args.new_tokens} new tokens, {args.rounds} rounds")
        report(results)


if __name__ == "__main__":
    main()
