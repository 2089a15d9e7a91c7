"""The guide's recipe for tuning a reader: LoRA on other passages' questions, then 200 joined SQuAD questions."""

import argparse
import json
import random
import re
import time
from collections import Counter
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from read_twice import Reader, convert
from read_twice.cli.main import main as read_twice
from read_twice.support.statistics import proportion
from read_twice.text.questions import contains

HELD_OUT = slice(80, 280)  # of squad.jsonl, as in the other results
FROM_OTHER_SETS = {"nq": 400, "drop": 100}
RECIPE = "--joined --lora 16 --per_device_train_batch_size 1 --gradient_accumulation_steps 4 --warmup_steps 10"
FIRST, SECOND = "--learning_rate 5e-4 --num_train_epochs 1", "--learning_rate 3e-4 --num_train_epochs 2"


def words(text: str) -> Counter:
    """As SQuAD's own scorer takes them: in lower case, without punctuation or articles."""
    return Counter(word for word in re.sub(r"[^\w\s]", "", text.lower()).split() if word not in ("a", "an", "the"))


def f1(found: str, expected: str) -> float:
    shared = (words(found) & words(expected)).total()
    return 2 * shared / (words(found).total() + words(expected).total()) if shared else 0.0


def score(folder: Path, questions: list[dict]) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    reader = Reader(model, tokenizer, "\n\n".join(dict.fromkeys(each["context"] for each in questions)))
    answers = reader.ask([each["question"] for each in questions], max_new_tokens=48)
    pairs = [(answer.text, each["answers"]) for answer, each in zip(answers, questions, strict=True)]
    right = proportion([contains(text, expected) for text, expected in pairs])
    mean_f1 = sum(max(f1(text, one) for one in expected) for text, expected in pairs) / len(pairs)
    print(f"{folder.name}: {right.percent()}% right, F1 {100 * mean_f1:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a converted model, unquantised")
    parser.add_argument("data", type=Path, help="a folder with squad.jsonl, nq.jsonl and drop.jsonl")
    parser.add_argument("out", type=Path, help="a new folder")
    args = parser.parse_args()
    sets = {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in args.data.glob("*.jsonl")}
    held_out = sets["squad"][HELD_OUT]
    scored = {each["context"] for each in held_out}
    in_domain = [each for each in sets["squad"] if each["context"] not in scored]
    training = list(in_domain)
    for name, count in FROM_OTHER_SETS.items():
        training += random.Random(0).sample(sets[name], count)
    args.out.mkdir()
    adapter = args.model
    convert(adapter, args.out / "before", quantize="int8")
    score(args.out / "before", held_out)
    for name, records, flags in (("all", training, FIRST), ("squad", in_domain, SECOND)):
        fields = [{field: each[field] for field in ("context", "question", "answers")} for each in records]
        (data := args.out / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in fields))
        start, base, adapter = time.process_time(), adapter, str(args.out / f"{name}-adapter")
        if read_twice(["sft", base, "--data", str(data), "--output_dir", adapter, *RECIPE.split(), *flags.split()]):
            raise SystemExit(1)
        print(f"{len(records)} questions took {(time.process_time() - start) / 60:.0f} core-minutes")
        convert(adapter, args.out / name, quantize="int8")
        score(args.out / name, held_out)


if __name__ == "__main__":
    main()
