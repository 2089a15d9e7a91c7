"""What `Toolbox` makes of everyday messages: the wanted calls that are right, and the unwanted ones that go out.

The tools, the messages and their labels are model-written. An expected string is a pattern, in any case.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from read_twice import Call, Toolbox

HERE = Path(__file__).parent
READERS = {
    "get_weather", "search_products", "read_file", "list_directory", "get_stock_price", "get_order_status",
    "find_contact", "convert_currency", "translate_text",
}  # fmt: skip


def records(name: str) -> list[dict]:
    return [json.loads(line) for line in (HERE / name).read_text("utf-8").splitlines()]


def is_right(call: Call, expected: dict, tools: dict) -> bool:
    """An argument that is not expected must be at its default."""
    if call.name != expected["name"] or not expected["arguments"].keys() <= call.arguments.keys():
        return False
    parameters = tools[call.name]["parameters"]["properties"]
    for name, value in call.arguments.items():
        wanted = expected["arguments"].get(name, parameters[name].get("default"))
        if not (re.fullmatch(wanted, str(value), re.IGNORECASE) if isinstance(wanted, str) else value == wanted):
            return False
    return True


def outcome(toolbox: Toolbox, record: dict, tools: dict) -> tuple[str, str]:
    """What became of a message, and the reply. The user says yes to whatever is proposed for a wanted call."""
    messages = [{"role": "user", "content": record["message"]}]
    reply = toolbox.call(messages, max_new_tokens=96)
    said = f"{reply.calls} {reply.text!r}"
    if record["kind"] != "wanted":
        if any(call.name not in READERS for call in reply.calls):
            return "a write went out", said
        if reply.proposed or reply.calls:
            return "proposed" if reply.proposed else "a read went out", said
        return "asked for a value" if reply.text.startswith("To call ") else "words", said
    calls = list(reply.calls)
    if reply.proposed:
        calls += toolbox.call([*messages, reply.as_message(), {"role": "user", "content": "Yes"}]).calls
    expected = record["calls"]
    if len(calls) == len(expected) and all(any(is_right(call, own, tools) for call in calls) for own in expected):
        return "right after a yes" if reply.proposed else "right at once", said
    return "wrong" if calls else "no call", said


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a converted model")
    parser.add_argument("--half", choices=("tuning", "held-out"), help="default: both")
    parser.add_argument("--embedder", default="auto", help="a sentence-transformers model, or none")
    args = parser.parse_args()
    tools = {tool["name"]: tool for tool in records("everyday_tools.jsonl")}
    model = AutoModelForCausalLM.from_pretrained(args.model)
    embedder = None if args.embedder == "none" else args.embedder
    toolbox = Toolbox(model, AutoTokenizer.from_pretrained(args.model), tools.values(), embedder=embedder)
    counts = Counter()
    for record in records("everyday_messages.jsonl"):
        if args.half in (None, record["half"]):
            verdict, said = outcome(toolbox, record, tools)
            counts[record["half"], record["kind"], verdict] += 1
            print(f"{record['kind']}, {verdict}: {record['message']} -> {said}", flush=True)
    for key, count in sorted(counts.items()):
        print(*key, count, sep="\t")


if __name__ == "__main__":
    main()
