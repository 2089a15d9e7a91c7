"""The time to pick a question's passages from many small documents, beside one document of the same text.

python -m benchmarks.speed.many_documents MODEL [--slots N] [--embedder NAME]
"""

import argparse
import statistics
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

from read_twice import Reader
from read_twice.documents.memory import Request

DOCUMENTS, QUESTIONS = 20_000, 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--slots", type=int)
    parser.add_argument("--embedder", help="default: none")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    tokenizer, options = AutoTokenizer.from_pretrained(args.model), {"slots": args.slots, "embedder": args.embedder}
    notes = [f"Box {number} holds part {number * 7919 % 99991}." for number in range(DOCUMENTS)]
    readers = [Reader(model, tokenizer, documents, **options) for documents in (notes, "\n\n".join(notes))]
    seconds: tuple[list[float], ...] = [], []
    for number in range(QUESTIONS):
        for reader, own in zip(readers, seconds, strict=True):
            start = time.perf_counter()
            reader.prepare(Request(f"What does box {number * 1201} hold?"))
            own.append(time.perf_counter() - start)
    many, one = map(statistics.median, seconds)
    print(f"{DOCUMENTS:,} documents, {readers[0].tokens:,} tokens: {1000 * many:.0f} ms a question")
    print(f"One document, {readers[1].tokens:,} tokens: {1000 * one:.0f} ms. Ratio: {many / one:.2f}")


if __name__ == "__main__":
    main()
