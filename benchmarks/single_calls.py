"""Writes records of one request and one call for `read-twice tools sft`, from conversations with several calls.

A request that has a sentence for each call is split. A call is kept only if its sentence holds all its values, since
any other would teach the model to invent. Some parameters that are given are marked optional, as they seldom are in
Seal-Tools and often are in real tools.
"""

import argparse
import copy
import gzip
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

OPTIONAL_SHARE = 0.3
SENTENCE_END = re.compile(r"(?<=[.?!])\s+(?=[A-Z])")
LINKING_WORDS = re.compile(r"^(First(ly)?|Then|Next|Also|Finally|Lastly|Additionally|After that|Afterwards?),?\s+")

Json = dict[str, Any]


def holds(sentence: str, value: Any) -> bool:
    if isinstance(value, list):
        return all(holds(sentence, item) for item in value)
    return isinstance(value, bool) or str(value).lower().removesuffix(".0") in sentence.lower()


def pairs(record: Json) -> Iterator[tuple[str, Json]]:
    """Each call of the first reply that has any, with the words that ask for it."""
    asked = ""
    for message in record["messages"]:
        asked += f" {message['content']}" * (message["role"] == "user")
        if calls := message.get("tool_calls"):
            sentences = [asked] if len(calls) == 1 else SENTENCE_END.split(asked)[-len(calls) :]
            if len(sentences) == len(calls):
                yield from zip(map(str.strip, sentences), calls, strict=True)
            return


def single_calls(record: Json, rng: random.Random) -> Iterator[Json]:
    tools = {tool["function"]["name"]: tool for tool in record["tools"]}
    for sentence, call in pairs(record):
        arguments = json.loads(call["function"]["arguments"])
        if not arguments or not holds(sentence, list(arguments.values())):
            continue
        tool = copy.deepcopy(tools[call["function"]["name"]])
        schema = tool["function"]["parameters"]
        required = schema.get("required", [])
        schema["required"] = required[:1] + [name for name in required[1:] if rng.random() > OPTIONAL_SHARE]
        request = LINKING_WORDS.sub("", sentence)
        asking = {"role": "user", "content": request[0].upper() + request[1:]}
        yield {"messages": [asking, {"role": "assistant", "content": "", "tool_calls": [call]}], "tools": [tool]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversations", type=Path, help="a .jsonl.gz of `messages` and `tools`")
    parser.add_argument("out", type=Path)
    parser.add_argument("--limit", type=int, default=1400, help="those with several arguments come first")
    args = parser.parse_args()
    rng = random.Random(0)
    with gzip.open(args.conversations, "rt", encoding="utf-8") as lines:
        records = [single for line in lines for single in single_calls(json.loads(line), rng)]
    records.sort(key=lambda own: len(json.loads(own["messages"][1]["tool_calls"][0]["function"]["arguments"])) < 2)
    with args.out.open("x", encoding="utf-8") as out:
        out.writelines(json.dumps(record) + "\n" for record in records[: args.limit])
    print(f"Wrote {min(len(records), args.limit):,} of {len(records):,} calls.")


if __name__ == "__main__":
    main()
