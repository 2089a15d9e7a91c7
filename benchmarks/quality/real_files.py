"""Evidence kept and right answers for questions as people type them, about real files, beside a usual retriever.

python -m benchmarks.quality.real_files MODEL FOLDER [--embedder NAME] [--split test] [--readers MODEL...]

real_files.jsonl has the questions and their evidence, all model-written.
docs/results/long-documents.md lists the files.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from transformers import AutoModelForCausalLM

from benchmarks.peers.chunk_retriever import ChunkRetriever, add_reader_arguments, open_reader
from read_twice.documents.answers import continuations
from read_twice.documents.memory import Request
from read_twice.support.statistics import proportion
from read_twice.text.files import gather
from read_twice.text.frame import Exchange
from read_twice.text.questions import contains

BATCH, ANSWER_TOKENS = 8, 48


def has_evidence(text: str, evidence: list[str]) -> bool:
    return all(" ".join(part.split()) in " ".join(text.split()) for part in evidence)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_reader_arguments(parser)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--split", choices=("tune", "test"), default="test")
    parser.add_argument(
        "--readers", nargs="+", default=[], help="models with that tokenizer, to answer the same prompts"
    )
    parser.add_argument("--limit", type=int, help="of the questions that have an answer, evenly spaced")
    args = parser.parse_args()
    records = map(json.loads, Path(__file__).with_suffix(".jsonl").read_text("utf-8").splitlines())
    asked = [record for record in records if record["split"] == args.split]
    answerable = [record for record in asked if "evidence" in record]
    count = min(args.limit or len(answerable), len(answerable))
    answerable = [answerable[index * len(answerable) // count] for index in range(count)]
    reader = open_reader(args).read(args.folder)
    peer = ChunkRetriever(reader, [document.text for document in gather([args.folder], "utf-8")], args.embedder)

    def request_of(record: dict) -> Request:
        return Request(record["question"], [Exchange(record["earlier"], "I see.")] if "earlier" in record else [])

    ours = [reader.prepare(request_of(record)) for record in answerable]
    for name, prompts in (("Ours", [p.ids for p in ours]), ("Peer", [peer.prompt(request_of(r)) for r in answerable])):
        by_kind = defaultdict(list)
        for record, ids in zip(answerable, prompts, strict=True):
            passages = (
                reader.tokenizer.decode(ids).rpartition(record["question"])[0].replace(record.get("earlier", "\0"), "")
            )
            by_kind[record["kind"]].append(has_evidence(passages, record["evidence"]))
        kept = proportion([is_kept for own in by_kind.values() for is_kept in own]).percent()
        kinds = ", ".join(f"{kind} {sum(own)}/{len(own)}" for kind, own in by_kind.items())
        print(f"{name}: kept {kept}, in {sum(map(len, prompts)) // count} tokens. {kinds}", flush=True)
        for source in args.readers:
            model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
            batches = (prompts[start : start + BATCH] for start in range(0, count, BATCH))
            outputs = [text for rows in batches for text in continuations(model, reader.tokenizer, rows, ANSWER_TOKENS)]
            verdicts = [contains(text, record["answers"]) for text, record in zip(outputs, answerable, strict=True)]
            print(f"{name}, read by {source}: right {proportion(verdicts).percent()}", flush=True)
    marked = [not reader.prepare(request_of(record)).found for record in asked if "evidence" not in record]
    print(f"Marked as not found: {proportion(marked).percent()} of {len(marked)} without an answer")
    print(f"False alarms: {proportion([not prompt.found for prompt in ours]).percent()} of {count}")


if __name__ == "__main__":
    main()
