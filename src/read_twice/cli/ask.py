"""Answer questions about documents: one, a file of them, or on a terminal a conversation."""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.cli.options import (
    add_encoding_argument,
    add_model_arguments,
    add_selection_arguments,
    json_object,
    open_model,
    positive,
)
from read_twice.configuration.base import RecurrentConfig
from read_twice.configuration.gated_ssm import is_hybrid
from read_twice.documents.asking import answer_all, converse, print_sources, stream_answer
from read_twice.documents.file import writers_lock
from read_twice.documents.reader import Reader, rereader
from read_twice.support.checks import require, require_repeats
from read_twice.support.files import require_new_file
from read_twice.text.files import Document, gather, printable, read_standard_input, some_of
from read_twice.text.prompt import LAYOUTS
from read_twice.text.questions import read_question_list


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser).required = False  # see `_find_model`
    parser.add_argument(
        "--context", nargs="+", action="append", default=[], metavar="PATH",
        help="files of text, PDF, Office, HTML, EPUB or mail, folders of them, or - for standard input",
    )  # fmt: skip
    asked = parser.add_mutually_exclusive_group()
    asked.add_argument("--question", action="append", metavar="TEXT", help="may be given several times")
    asked.add_argument(
        "--questions", action="append", metavar="FILE", help="one a line, or records of question and, if known, answers"
    )
    add_encoding_argument(parser)
    parser.add_argument(
        "--repeats", type=positive, help="times the text is shown (default: 2 in a fresh prompt, else 1)"
    )
    parser.add_argument("--layout", choices=LAYOUTS, default=LAYOUTS[0])
    parser.add_argument("--cue", metavar="TEXT", help="the start of the answer, for a base model to complete")
    parser.add_argument("--max-length", type=positive, help="cut the document so that the prompt has this many tokens")
    parser.add_argument("--max-new-tokens", type=positive, default=128, help="default: 128")
    state = parser.add_mutually_exclusive_group()
    state.add_argument("--save-state", metavar="FILE", help="keep the state after the documents alone")
    state.add_argument("--state", metavar="FILE", help="go on from a state that --save-state wrote")
    state.add_argument("--reread", action="store_true", help="give each question a fresh prompt")
    parser.add_argument("--out", type=Path, metavar="FILE", help="for the answers to --questions (default: print them)")
    parser.add_argument("--batch-size", type=positive, default=8, help="default: 8")
    parser.add_argument("--sources", action="store_true", help="print the passages that each answer was read from")
    parser.add_argument(
        "--decline",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="where nothing matches, show the nearest passages in place of an answer (the default)",
    )
    parser.add_argument(
        "--whole",
        action=argparse.BooleanOptionalAction,
        help="read all the text, or only passages (default: as the question says)",
    )
    library = parser.add_argument_group("the documents of a --state file, which all but --documents rewrite")
    library.add_argument("--documents", action="store_true", help="print their names")
    library.add_argument("--add", nargs="+", default=[], metavar="PATH", help="read more, or read a file again")
    library.add_argument("--remove", nargs="+", default=[], metavar="NAME", help="forget some")
    library.add_argument("--refresh", action="store_true", help="save the changes to their files and folders")
    add_selection_arguments(parser)
    parser.add_argument(
        "--chat-template-kwargs", type=json_object, metavar="JSON", help='such as {"enable_thinking": true}'
    )


def _find_model(args: argparse.Namespace) -> None:
    """In `ask --context FILE MODEL`, argparse gives both names to the flag. Afterwards `args.context` is one list."""
    if args.model is None:
        longer = [names for names in args.context if len(names) > 1]
        require(longer, "Name the model first: read-twice ask MODEL --context PATH ...")
        args.model = longer[-1].pop()
    args.context = list(dict.fromkeys(name for names in args.context for name in names if name))


def _is_conversation(args: argparse.Namespace) -> bool:
    return not (args.question or args.questions or args.save_state or args.documents or _changes_state(args))


def _changes_state(args: argparse.Namespace) -> bool:
    return bool(args.add or args.remove or args.refresh)


def _check(args: argparse.Namespace) -> None:
    require(args.context or args.state, "Name the document with --context, or its saved state with --state.")
    require(
        not _is_conversation(args) or (sys.stdin.isatty() and "-" not in args.context),
        "Ask with --question or --questions, or keep the document with --save-state. A conversation needs a terminal.",
    )
    require(
        args.state or not (args.documents or _changes_state(args)),
        "--documents, --add, --remove and --refresh work on a saved file. Name it with --state.",
    )
    require(all(map(str.strip, args.question or ())) or args.cue, "The question is empty; give one, or a --cue.")
    require(args.questions or not args.out, "--out takes the answers to --questions.")
    require(not (args.reread and _is_conversation(args)), "A conversation reads the document once; drop --reread.")
    require(
        _is_whole_and_first(args) or not _must_read_once(args),
        "A state holds the whole document, read first; drop --layout and --max-length.",
    )
    require_repeats("--repeats", args.repeats or 1)
    if args.state and not Path(args.state).exists():
        raise FileNotFoundError(f"{args.state} does not exist. Write it with --context PATH --save-state FILE.")
    outputs = [Path(path) for path in (args.out, args.save_state) if path]
    require(len({path.resolve() for path in outputs}) == len(outputs), "--out and --save-state name one file.")
    for path in outputs:
        require_new_file(path)


def _is_whole_and_first(args: argparse.Namespace) -> bool:
    return args.layout == LAYOUTS[0] and not args.max_length


def _must_read_once(args: argparse.Namespace) -> bool:
    return bool(args.state or args.save_state or _is_conversation(args))


def _gathered(args: argparse.Namespace, names: list[str]) -> Any:
    sources = [read_standard_input(args.encoding) if name == "-" else Path(name) for name in names]
    return gather(sources, args.encoding, leaving_out=_own_files(args))


def _own_files(args: argparse.Namespace) -> list[Path]:
    return [Path(name) for name in (*(args.questions or ()), args.out, args.state, args.save_state) if name]


def _open_reader(
    args: argparse.Namespace, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, documents: list[Document]
) -> tuple[Reader, bool]:
    """Also whether each question gets a fresh prompt. Recurrent models, and any with slots, read the documents once."""
    options = {name: getattr(args, name) for name in ("slots", "embedder", "chat_template_kwargs")}
    given: Any = documents  # they have been read before the model, which takes longer to fail
    if args.state:
        options |= {"leaving_out": _own_files(args), "refresh": not _changes_state(args)}
        reader = Reader.load(args.state, model, tokenizer, given, **options)
    else:
        reader = Reader(model, tokenizer, **options)
    require(reader.slots or not args.sources, "--sources needs slots for passages to fill. Give --slots, such as 512.")
    is_recurrent = isinstance(model.config, RecurrentConfig) and not is_hybrid(model.config)
    can_read_once = (reader.slots or is_recurrent) and _is_whole_and_first(args)
    is_fresh = not _must_read_once(args) and (args.reread or not can_read_once)
    require(reader.slots or args.whole is not False, "--no-whole needs slots, such as --slots 512.")
    if args.state:
        _change_state(args, reader)
    else:
        with _saving_if_stopped(reader, args.save_state):
            (rereader(reader, args.layout, args.max_length) if is_fresh else reader).read(given)
    return reader, is_fresh


def _change_state(args: argparse.Namespace, reader: Reader) -> None:
    if not _changes_state(args):
        return
    with _saving_if_stopped(reader, args.state, overwrite=True):
        for name in args.remove:
            reader.remove(name)
        changed = reader.refresh()
        reader.read(_gathered(args, args.add))
    require(reader.documents, f"That would leave {args.state} empty, so it was not changed. Delete the file instead.")
    reader.save(args.state, overwrite=True)
    refreshed = f"Refreshed {len(changed):,}{f' ({some_of(changed)})' if changed else ''}. " * (
        args.refresh or bool(changed)
    )
    if stale := [f"{name} is {fault}" for name, fault in reader.stale.items()]:
        refreshed += f"Kept the earlier text of {len(stale):,} ({some_of(stale)}), which --remove forgets. "
    print(f"{refreshed}{args.state} holds {len(reader.documents):,} documents.", file=sys.stderr)


@contextmanager
def _saving_if_stopped(reader: Reader, path: str | None, overwrite: bool = False) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if path and reader.documents:
            reader.save(path, overwrite)
            print(
                f"Stopped. {path} holds the {len(reader.documents):,} finished documents. To go on, give it as "
                "--state, and the same paths to --add.",
                file=sys.stderr,
            )
        raise


def run(args: argparse.Namespace) -> None:
    _find_model(args)
    _check(args)
    records = [record for name in args.questions or () for record in read_question_list(name, args.encoding)]
    documents = _gathered(args, args.context)
    model, tokenizer = open_model(args)
    start = time.perf_counter()
    with writers_lock(args.state) if _changes_state(args) else nullcontext():
        reader, is_fresh = _open_reader(args, model, tokenizer, documents)
    if args.save_state:
        reader.save(args.save_state)
        print(f"Wrote the state after {reader.tokens:,} tokens to {args.save_state}", file=sys.stderr)

    if args.documents:
        print(*map(printable, reader.documents), sep="\n")

    options = {"cue": args.cue, "max_new_tokens": args.max_new_tokens, "batch_size": args.batch_size}
    options |= {"repeats": args.repeats or (2 if is_fresh else 1), "decline": args.decline, "whole": args.whole}
    if _is_conversation(args):
        converse(reader, args.sources, **options)
    for question in args.question or ():
        if len(args.question) > 1:
            print(f"> {question}")
        answer = stream_answer(reader, question, **options)
        print_sources(answer, args.sources)
    if records:
        answer_all(reader, records, args.out, start, **options)
