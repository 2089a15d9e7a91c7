"""Answer questions about documents: one, a file of them, or on a terminal a conversation."""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.cli.options import add_encoding_argument, add_model_arguments, open_model, positive
from read_twice.configuration.base import RecurrentConfig
from read_twice.data.documents import Document, gather, read_standard_input
from read_twice.data.questions import read_question_list
from read_twice.prompting.prompt import LAYOUTS
from read_twice.reader.asking import Asker, answer_records, converse, print_sources, stream_answer
from read_twice.reader.reader import Reader
from read_twice.reader.rereader import Rereader
from read_twice.support.checks import require, require_repeats
from read_twice.support.files import append_line, require_new_file
from read_twice.support.statistics import proportion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser).required = False  # see `_find_model`
    parser.add_argument(
        "--context", nargs="+", action="append", default=[], metavar="PATH",
        help="text, PDF, DOCX or HTML files, folders of them, or - for standard input",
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
    # argparse would now find these abbreviations of older flags ambiguous.
    short = [f"--{'question'[:n]}" for n in range(1, 8)]
    parser.add_argument(*short, action="append", dest="question", help=argparse.SUPPRESS)
    parser.add_argument("--r", "--re", dest="repeats", type=positive, help=argparse.SUPPRESS)


def _find_model(args: argparse.Namespace) -> None:
    """In `ask --context FILE MODEL`, argparse gives both names to the flag. Afterwards `args.context` is one list."""
    if args.model is None:
        longer = [names for names in args.context if len(names) > 1]
        require(longer, "Name the model first: read-twice ask MODEL --context PATH ...")
        args.model = longer[-1].pop()
    args.context = list(dict.fromkeys(name for names in args.context for name in names if name))


def _is_conversation(args: argparse.Namespace) -> bool:
    return not (args.question or args.questions or args.save_state)


def _check(args: argparse.Namespace) -> None:
    require(args.context or args.state, "Name the document with --context, or its saved state with --state.")
    require(
        not _is_conversation(args) or (sys.stdin.isatty() and "-" not in args.context),
        "Ask with --question or --questions, or keep the document with --save-state. A conversation needs a terminal.",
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


def _documents(args: argparse.Namespace) -> list[Document]:
    sources = [read_standard_input(args.encoding) if name == "-" else Path(name) for name in args.context]
    own = [Path(name) for name in (*(args.questions or ()), args.out, args.state, args.save_state) if name]
    return gather(sources, args.encoding, leaving_out=own)


def _asker(
    args: argparse.Namespace, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, documents: list[Document]
) -> Asker:
    """Our models read the documents once, for one question as for many. Otherwise each gets a fresh prompt."""
    require(
        getattr(model.config, "slots", None) or not args.sources,
        "--sources needs a model that selects. Drop the flag, or make one of a Llama, Mistral or Qwen with "
        "`read-twice convert TEACHER DST --slots 1024`.",
    )
    can_read_once = isinstance(model.config, RecurrentConfig) and _is_whole_and_first(args) and not args.reread
    if not (can_read_once or _must_read_once(args)):
        options = {"repeats": args.repeats or 2, "layout": args.layout, "cue": args.cue, "max_length": args.max_length}
        return Rereader(model, tokenizer, documents, options, args.max_new_tokens)

    given: Any = documents  # they have been read before the model, which takes longer to fail
    reader = Reader.load(args.state, model, tokenizer, given) if args.state else Reader(model, tokenizer, given)
    if args.save_state:
        reader.save(args.save_state)
        print(f"Wrote the state after {reader.tokens:,} tokens to {args.save_state}", file=sys.stderr)
    sizes = {"max_new_tokens": args.max_new_tokens, "batch_size": args.batch_size}
    return partial(reader.ask, cue=args.cue, repeats=args.repeats or 1, **sizes)


def _answer_all(args: argparse.Namespace, ask: Asker, records: list[dict[str, Any]], start: float) -> None:
    """Writes each answer as soon as it is made."""
    verdicts = []
    try:
        for record in answer_records(ask, records, args.batch_size):
            if args.out:
                append_line(args.out, json.dumps(record))
            else:
                print(json.dumps(record), flush=True)
            verdicts.append(record.get("correct"))
    except KeyboardInterrupt:
        if args.out and verdicts:
            print(f"Stopped. {args.out} holds the first {len(verdicts):,} of {len(records):,}.", file=sys.stderr)
        raise
    scored = [verdict for verdict in verdicts if verdict is not None]
    accuracy = f" Accuracy on {len(scored):,}, %: {proportion(scored).percent()}." if scored else ""
    print(f"Answered {len(records):,} in {time.perf_counter() - start:.1f} s.{accuracy}", file=sys.stderr)


def run(args: argparse.Namespace) -> None:
    _find_model(args)
    _check(args)
    records = [record for name in args.questions or () for record in read_question_list(name, args.encoding)]
    documents = _documents(args)
    model, tokenizer = open_model(args)
    start, ask = time.perf_counter(), _asker(args, model, tokenizer, documents)
    if _is_conversation(args):
        converse(ask, tokenizer, args.sources)
    for question in args.question or ():
        if len(args.question) > 1:
            print(f"> {question}")
        answer = stream_answer(ask, tokenizer, question)
        print_sources(answer.sources if args.sources else ())
    if records:
        _answer_all(args, ask, records, start)
