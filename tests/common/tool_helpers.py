"""A small invented benchmark in BFCL's files."""

import functools
import json
import runpy
from types import SimpleNamespace

import torch
from helpers import ROOT
from training_helpers import write_jsonl

from read_twice.studies.tools.bfcl import CATEGORIES
from read_twice.tools.grammar import Grammar, GrammarLogitsProcessor, lexicon_of

THINGS = ("owl", "elm", "fog", "ink", "oar", "yam")


def tool(name, description="", **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "dict", "properties": properties, "required": list(types)}
    return {"name": name, "description": description, "parameters": parameters}


def write_bfcl(folder):
    (folder / "possible_answer").mkdir(parents=True)
    for category in CATEGORIES:
        questions, keys = [], []
        for index, thing in enumerate(THINGS):
            name, said = f"{category}_{index}", [[{"role": "user", "content": f"Count {index} {thing}."}]]
            questions.append({"id": name, "question": said, "function": [tool(f"n.{thing}", thing, x="integer")]})
            keys.append({"id": name, "ground_truth": [{f"n.{thing}": {"x": [index]}}]})
        for place, records in (("", questions), ("possible_answer/", keys)):
            (folder / f"{place}BFCL_v4_{category}.json").write_text("\n".join(map(json.dumps, records)))
    return str(folder)


def evaluate(tmp_path, model, out, *extra):
    folder = str(tmp_path / "bfcl") if (tmp_path / "bfcl").exists() else write_bfcl(tmp_path / "bfcl")
    options = ["--style", "json", "--max-new-tokens", "14", "--device", "cpu", "--batch-size", "4"]
    return ["tools", "eval", model, "--data", folder, "--out", str(tmp_path / out), *options, *extra]


def predictions(folder):
    rows = [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]
    return {row["key"]: row for row in rows}


def study_inputs(tmp_path):
    if not (tmp_path / "bfcl").exists():
        write_bfcl(tmp_path / "bfcl")
        calls = [
            {"query": f"Go {n}", "tools": [tool(f"go{n}")], "answers": [{"name": f"go{n}", "arguments": {}}]}
            for n in range(4)
        ]
        write_jsonl(tmp_path / "calls.jsonl", calls)
    return ["--bfcl", tmp_path / "bfcl", "--data", tmp_path / "calls.jsonl"]


def study(tmp_path, out, *extra):
    inputs = study_inputs(tmp_path)
    sizes = ["--pool-sizes", 2, "--limit", 2, "--max_steps", 2, "--save_steps", 1, "--use_cpu", "--disable_tqdm", 1]
    return ["tools", "study", *map(str, [*extra, "--out", tmp_path / out, *inputs, *sizes])]


def names_allow(prompter, text, names):
    """Whether the grammar that holds only the names lets a model write the whole text."""
    grammar = Grammar(lexicon_of(prompter.tokenizer, prompter.ends))
    tools = [{"name": name} for name in names]
    reply = prompter.format.grammar(grammar, tools, is_single=False, words=None, names_only=True)
    return can_write(prompter.tokenizer, prompter.ends, grammar.finish(reply), text.removesuffix("<|end|>"))


def can_write(tokenizer, ends, grammar, text):
    """Whether a grammar lets a model write the text, and then end. `text` may be ids."""
    ids = tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text
    processor = GrammarLogitsProcessor(lexicon_of(tokenizer, ends), [grammar], prompt_length=0)
    has_followed = processor._matcher(0, tuple(ids)) is not None
    return has_followed and bool(processor._allowed_tokens(torch.tensor([ids]), len(tokenizer))[0, ends[0]])


@functools.cache
def benchmark(name):
    """A script of benchmarks/quality, as a module."""
    return SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "quality" / f"{name}.py")))
