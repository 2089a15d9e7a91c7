"""The README and the manual work as written: their Python runs, their commands parse, and their links lead somewhere.

A page's snippets run in order, in one namespace and a folder of their own. Tiny models stand in for the hub ids and
folders in `STAND_INS`, uploads go to a Hub on loopback, and an OpenAI client gets a server of this process.
"""

import argparse
import functools
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import doc_pages
import pytest
from doc_pages import FLAG, PAGES, name_of
from helpers import FIXTURES, ROOT, byte_tokenizer, text_model
from hybrid_models import text_hybrid
from selection_helpers import document, saved_selecting
from server_helpers import serving
from training_helpers import saved_text_model
from transformers import HfArgumentParser, TrainingArguments

from read_twice import to_mamba2
from read_twice.cli.main import COMMANDS, _parse, main
from read_twice.cli.options import add_commands
from read_twice.cli.training import parse_trainer_flags
from read_twice.conversion.convert import convert

each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def _with_tokenizer(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer(chat=True).save_pretrained(folder)


def _granite():
    return text_hybrid("granitemoehybrid", max_position_embeddings=4096)


# By the name that a snippet gives in quotation marks, what writes a stand-in to a path.
STAND_INS = {
    "smol": saved_selecting,
    "smol-int8": lambda path: convert(saved_selecting(path.with_name("original")), path, quantize="int8"),
    "smol-faithful": lambda path: saved_text_model("hybrid", path),
    "hazyresearch/JRT-360M-30B": lambda path: shutil.copytree(FIXTURES / "jrt-tiny", path),
    "state-spaces/mamba2-130m": lambda path: to_mamba2(text_model("ssm")).save_pretrained(path),
    "EleutherAI/gpt-neox-20b": lambda path: byte_tokenizer().save_pretrained(path),
    "ibm-granite/granite-4.0-h-350m": lambda path: _with_tokenizer(_granite(), path),
    "manual.txt": lambda path: path.write_text(document(), "utf-8"),
}
# Flags that the docs name, of other programs than ours.
OTHER_FLAGS = {
    "lm-eval": {"--model", "--model_args", "--tasks"},
    "convert_hf_to_gguf.py": {"--no-mtp"},
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    @functools.cache
    def built(name):
        STAND_INS[name](path := tmp_path_factory.mktemp("stand-in") / Path(name).name)
        return path

    def place(name, kind):
        Path(name).parent.mkdir(exist_ok=True)
        (shutil.copytree if built(kind).is_dir() else shutil.copy)(built(kind), name)

    return place


def _serve_to_clients(stack, monkeypatch):
    """As the guide to serving starts it, but on a free port, to which every new client is led."""
    assert main(["ask", "smol", "--context", "manual.txt", "--save-state", "manual.safetensors"]) == 0
    client = stack.enter_context(serving("smol", "--state", "manual.safetensors"))
    monkeypatch.setattr("openai.OpenAI", lambda base_url, api_key: client)


@pytest.mark.parametrize("page", [page for page in PAGES if doc_pages.blocks(page, "python")], ids=name_of)
def test_the_python_runs(page, stand_in, hub, monkeypatch):
    snippets = doc_pages.blocks(page, "python")
    code = "".join(snippets)
    for module in {"datasets", "openai", "trl"} & set(re.findall(r"^from (\w+)", code, re.MULTILINE)):
        pytest.importorskip(module)
    quantised = {words[3] for words in doc_pages.shell_lines(page) if "--quantize" in words}  # by `convert SRC DST`
    for name in STAND_INS:
        if f'"{name}"' in code:
            stand_in(name, "smol-int8" if name == "smol" and name in quantised else name)
    namespace = {"__name__": "__main__"}
    with ExitStack() as stack:
        if "OpenAI(" in code:
            _serve_to_clients(stack, monkeypatch)
        for snippet in snippets:
            exec(compile(snippet, str(page), "exec"), namespace)
    assert bool(hub.repositories) == ("push_to_hub(" in code)


def _flags_of(parser):
    """Its own and its commands', without the abbreviations that it hides."""
    flags = {flag for action in parser._actions if action.help != argparse.SUPPRESS for flag in action.option_strings}
    commands = [action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return flags.union(*(_flags_of(command) for group in commands for command in group.values()))


@functools.cache
def known_flags(command=None):
    """Of one command, or of all. Trainer's count for the commands that pass flags on."""
    parser = argparse.ArgumentParser()
    add_commands(parser, "command", {command: COMMANDS[command]} if command else COMMANDS)
    flags = _flags_of(parser) | OTHER_FLAGS.get(command, set())
    if command in (None, "distill", "pretrain", "sft", "tools", "train-examples"):
        flags |= _flags_of(HfArgumentParser(TrainingArguments))
    return flags if command else flags.union(*OTHER_FLAGS.values())


def _parse_the_rest(args, folder):
    """What our parser hands on goes to the parser that it is meant for."""
    if args.command == "lm-eval":
        pytest.importorskip("lm_eval._cli").HarnessCLI()._parser.parse_args(["run", *args.other_flags])
    else:
        parse_trainer_flags(args, folder)


@each_page
def test_the_commands_parse(page, tmp_path):
    assert doc_pages.languages(page) <= {*doc_pages.SHELLS, "python", "json", "text"}, "a block would go unchecked"
    for words in doc_pages.shell_lines(page):
        if (arguments := doc_pages.our_arguments(words)) is not None:
            args = _parse(arguments)
            if args.other_flags:
                _parse_the_rest(args, tmp_path)
            else:  # argparse also takes a flag that has been cut short
                assert set(FLAG.findall(" ".join(arguments))) <= known_flags(args.command), words
        elif words[:2] == ["python", "-m"] and words[2].startswith("benchmarks."):
            _check_script(words[2].replace(".", "/") + ".py", words[3:])
        elif words[0] == "python" and words[1].startswith("examples/"):
            _check_script(words[1], words[2:])


def _check_script(name, words):
    source = (ROOT / name).read_text("utf-8")
    assert [flag for flag in FLAG.findall(" ".join(words)) if f'"{flag}"' not in source] == [], name


@each_page
def test_the_flags_in_sentences_exist(page):
    for span in doc_pages.spans(page):
        first, *rest = span.removeprefix("read-twice ").split()
        if re.fullmatch(r"(benchmarks|examples)/[\w/]+\.py", first):
            _check_script(first, rest)
        elif first in COMMANDS or first.startswith("--"):
            assert set(FLAG.findall(span)) <= known_flags(first if first in COMMANDS else None), span
        else:
            assert not span.startswith("read-twice "), f"{span} names no command"


@each_page
def test_the_links_lead_somewhere(page):
    broken = []
    for link in doc_pages.links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in doc_pages.anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {(index.parent / link.partition("#")[0]).resolve() for link in doc_pages.links(index)}
    assert [name_of(page) for page in PAGES[1:] if page != index and page.resolve() not in listed] == []


def test_the_pages_that_the_code_names_exist():
    files = [path for folder in ("src", "tests", "benchmarks", "examples") for path in (ROOT / folder).rglob("*")]
    texts = [path.read_text("utf-8") for path in files if path.suffix in (".py", ".sh", ".md")]
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
