"""Answers about configs, JSON, logs, tables, code and notebooks, under default settings.

python -m benchmarks.quality.working_files MODEL [--split test] [--embedder NAME] [--no-answers]

The files of two invented projects, one to tune on and one to test on, and their questions are all model-written.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.peers.chunk_retriever import add_reader_arguments, open_reader
from benchmarks.quality.invented_projects import PROJECTS
from benchmarks.quality.real_files import ANSWER_TOKENS, has_evidence
from read_twice.documents.memory import Request
from read_twice.support.statistics import proportion
from read_twice.text.questions import contains


def write_project(split: str, folder: Path) -> Path:
    for name, text in PROJECTS[split]().items():
        (folder / name).write_text(text, "utf-8")
    return folder


def questions_of(split: str) -> list[dict]:
    records = map(json.loads, Path(__file__).with_suffix(".jsonl").read_text("utf-8").splitlines())
    return [record for record in records if record["split"] == split]


def report(title: str, verdicts: list[bool]) -> None:
    print(f"{title}: {proportion(verdicts).percent()}, {sum(verdicts)} of {len(verdicts)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_reader_arguments(parser)
    parser.add_argument("--split", choices=PROJECTS, default="test")
    parser.add_argument("--no-answers", action="store_true", help="measure only what is kept and declined")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        reader = open_reader(args).read(write_project(args.split, Path(folder)))
        asked = [(record, reader.prepare(Request(record["question"]))) for record in questions_of(args.split)]
        good = [(record, prompt) for record, prompt in asked if "answers" in record]
        shown = ["\n".join(f"{own.context}\n{own.text}" for own in prompt.sources) for _, prompt in good]
        print(f"The files have {reader.tokens:,} tokens.")
        report(
            "Evidence kept", [has_evidence(text, own["evidence"]) for text, (own, _) in zip(shown, good, strict=True)]
        )
        report("Good questions declined", [not prompt.found for _, prompt in good])
        report("Others answered", [bool(prompt.found) for record, prompt in asked if "answers" not in record])
        if args.no_answers:
            return
        given = [record for record, prompt in asked if prompt.found]
        verdicts = []
        for record in given:
            text = reader.ask(record["question"], max_new_tokens=ANSWER_TOKENS).text if "answers" in record else ""
            verdicts.append(contains(text, record.get("answers", ())))
            print(json.dumps({"question": record["question"], "output": text, "correct": verdicts[-1]}), flush=True)
        report("Right, of all answers given", verdicts)


if __name__ == "__main__":
    main()
