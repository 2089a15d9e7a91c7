"""What a grammar, and a large catalogue, do to the time of a tool call. Contenders take turns."""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.beside_llama_cpp import Clock
from read_twice import Toolbox
from read_twice.studies.tools.bfcl import read_entries
from read_twice.tools.caller import ToolRequest

REQUESTS = 20


def timed_call(toolbox: Toolbox, request: str) -> float:
    start = time.perf_counter()
    toolbox.call(request, tool_choice="required", parallel=False)
    return time.perf_counter() - start


def under_its_grammar(toolbox: Toolbox, tools: list, request: str) -> float:
    """The time to write a call, over that for as many tokens written freely. Neither includes reading the prompt."""
    caller, prompter = toolbox._caller, toolbox._prompter
    prompt = caller.prepare(prompter, ToolRequest([{"role": "user", "content": request}], tools, "required"))
    ids, held, free = torch.tensor([prompt.ids]), Clock(), Clock()
    options = {"logits_processor": caller.processors(prompter, [prompt]), "eos_token_id": caller.ends(prompter)}
    new = caller.model.generate(ids, max_new_tokens=128, streamer=held, **options).shape[1] - ids.shape[1]
    caller.model.generate(ids, max_new_tokens=new, eos_token_id=None, streamer=free)
    return held.phases(new).second / free.phases(new).second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a converted model")
    parser.add_argument("bfcl", help="a folder of BFCL's v4 files")
    parser.add_argument("--embedder", help="default: none")
    args = parser.parse_args()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
    entries = read_entries("simple_python", args.bfcl)
    catalogue = {tool["name"]: tool for entry in reversed(entries) for tool in entry.tools}
    large = Toolbox(model, tokenizer, catalogue.values(), embedder=args.embedder)
    timed_call(large, "Index the catalogue.")
    among_all, with_grammar = [], []
    for entry in entries[:: len(entries) // REQUESTS]:
        request, alone = entry.request, Toolbox(model, tokenizer, entry.tools)
        timed_call(alone, "Read the opening.")
        among_all.append(timed_call(large, request) / timed_call(alone, request))
        with_grammar.append(under_its_grammar(alone, entry.tools, request))
    for name, ratios in ((f"Among {len(catalogue)} tools", among_all), ("Under its grammar", with_grammar)):
        low, median, high = statistics.quantiles(ratios)
        print(f"{name}: {median:.2f} of the time, and {low:.2f} to {high:.2f} for the middle half of the requests")


if __name__ == "__main__":
    main()
