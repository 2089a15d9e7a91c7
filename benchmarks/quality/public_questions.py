"""Evidence kept on public sets of harder questions, beside BM25 over fixed chunks with the same room.

python -m benchmarks.quality.public_questions MODEL FOLDER SET... [--embedder NAME] [--split dev] [--limit N]

FOLDER has SET.jsonl.gz for each of hotpotqa, 2wikimultihopqa, covid-qa, squad2 and xquad-LANGUAGE.
"""

import argparse
import gzip
import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.chunk_retriever import ChunkRetriever, add_reader_arguments, open_reader
from read_twice.documents.memory import Request
from read_twice.support.statistics import paired_difference, proportion

LANGUAGES = {"de": "german", "es": "spanish", "ru": "russian", "zh": "chinese"}
PAPERS = 8  # of COVID-QA, each read alone
EVIDENCE = 40  # characters at the start of a long answer


class Pool(NamedTuple):
    """Texts, and questions about them. Each question needs a list of (text, words); with no words, any part of it."""

    texts: list[str]
    questions: list[tuple[str, list[tuple[int, str]]]]


def pools_of(name: str, records: list[dict]) -> list[Pool]:
    if name == "covid-qa":
        papers = records[:: len(records) // PAPERS][:PAPERS]
        starts = [[(q["question"], [(0, q["answers"][0].strip()[:EVIDENCE])]) for q in p["questions"]] for p in papers]
        return [Pool([paper["text"]], own) for paper, own in zip(papers, starts, strict=True)]
    if "passages" in records[0]:
        own = [[(f"# {p['title']}\n{p['text']}", p["supporting"]) for p in record["passages"]] for record in records]
        texts = list(dict.fromkeys(text for passages in own for text, _ in passages))
        needs = [[(texts.index(text), "") for text, is_needed in passages if is_needed] for passages in own]
        return [Pool(texts, [(record["question"], need) for record, need in zip(records, needs, strict=True)])]
    texts = list(dict.fromkeys(record["context"] for record in records))
    return [Pool(texts, [(r["question"], [(texts.index(r["context"]), r["answers"][0])]) for r in records])]


def is_kept(needs: list[tuple[int, str]], passages: list[tuple[int, str]]) -> bool:
    def flat(text: str) -> str:
        return "".join(text.split())

    return all(any(own == number and flat(words) in flat(text) for own, text in passages) for number, words in needs)


def report_unanswered(args: argparse.Namespace, records: list[dict]) -> None:
    """Half of the articles are read, and the answerable questions of both halves are asked."""
    read = set(sorted({record["title"] for record in records})[::2])
    reader = open_reader(args).read(list(dict.fromkeys(r["context"] for r in records if r["title"] in read)))
    for title, is_read in (("False alarms", True), ("Marked, of those about the other articles", False)):
        asked = [r["question"] for r in records if r["answerable"] and (r["title"] in read) == is_read]
        print(
            f"  {title}: {proportion([not reader.prepare(Request(q)).found for q in asked]).percent()} of {len(asked)}"
        )
    asked = [r["question"] for r in records if not r["answerable"] and r["title"] in read]
    marked = proportion([not reader.prepare(Request(question)).found for question in asked]).percent()
    print(f"  Marked, of those written to look answerable: {marked} of {len(asked)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_reader_arguments(parser)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--split", choices=("train", "dev"), default="dev")
    parser.add_argument("--limit", type=int, help="of the first records of a set of chains")
    args = parser.parse_args()
    for name in args.sets:
        with gzip.open(args.folder / f"{name}.jsonl.gz", "rt", encoding="utf-8") as file:
            records = [record for record in map(json.loads, file) if record.get("split", args.split) == args.split]
        print(name, flush=True)
        if name == "squad2":
            report_unanswered(args, records)
            continue
        ours, theirs = [], []
        for pool in pools_of(name, records[: args.limit] if "passages" in records[0] else records):
            reader = open_reader(args).read(pool.texts)
            peer = ChunkRetriever(reader, pool.texts, None, LANGUAGES.get(name.removeprefix("xquad-"), "english"))
            for question, needs in pool.questions:
                sources = reader.prepare(Request(question)).sources
                ours.append(is_kept(needs, [(int(source.document) - 1, source.text) for source in sources]))
                theirs.append(
                    is_kept(needs, [(peer.owners[n], peer.chunks[n]) for n in peer.choose(Request(question))])
                )
        lead = paired_difference(ours, theirs).percent("+")
        print(f"  {len(ours)} questions. Ours: {proportion(ours).percent()}. BM25: {proportion(theirs).percent()}.")
        print(f"  Lead: {lead}", flush=True)


if __name__ == "__main__":
    main()
