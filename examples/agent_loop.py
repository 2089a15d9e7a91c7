"""An agent's loop over two hundred tools, with reads, a confirmed write and a refused one: agent_loop.py MODEL [URL]

Start `read-twice serve MODEL` first.
"""

import json
import sys

from many_tools import TOOLS, WORKING
from openai import OpenAI

CONVERSATIONS = [
    ["Find the customer named Maria Lopez, and then get the account balance."],
    ["Archive invoice 731.", "Yes."],
    ["Don't delete contract 58.", "No!"],
]
MOST_STEPS = 5


def answer(messages):
    """Runs the calls that go out, until the reply is words. Those may be a proposal, which the user then answers."""
    for _ in range(MOST_STEPS):
        reply = client.chat.completions.create(
            model=model, messages=messages, tools=TOOLS, parallel_tool_calls=False, temperature=0, max_tokens=64
        )
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            run = WORKING.get(call.function.name, lambda **_: "done")
            result = json.dumps(run(**json.loads(call.function.arguments)))
            print(f"Call: {call.function.name}({call.function.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return "(stopped)"


model = sys.argv[1]
client = OpenAI(base_url=sys.argv[2] if sys.argv[2:] else "http://127.0.0.1:8000/v1", api_key="unused")
for conversation in CONVERSATIONS:
    messages = []
    for text in conversation:
        print(f"User: {text}")
        messages.append({"role": "user", "content": text})
        print(f"Assistant: {answer(messages)}")
    print()
