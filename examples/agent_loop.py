"""An agent's loop over two hundred tools, whose second call needs the first's result: agent_loop.py MODEL [URL]

Start `read-twice serve MODEL` first.
"""

import json
import sys

from many_tools import TOOLS, WORKING
from openai import OpenAI

REQUEST = "Find the customer named Maria Lopez, and then get the account balance."
MOST_STEPS = 5

model, url = sys.argv[1], sys.argv[2] if sys.argv[2:] else "http://127.0.0.1:8000/v1"
client, messages = OpenAI(base_url=url, api_key="unused"), [{"role": "user", "content": REQUEST}]
print(f"User: {REQUEST}")
for _ in range(MOST_STEPS):
    reply = client.chat.completions.create(
        model=model, messages=messages, tools=TOOLS, parallel_tool_calls=False, temperature=0, max_tokens=64
    )
    messages.append(message := reply.choices[0].message)
    if not message.tool_calls:
        print(f"Assistant: {message.content}")
        break
    for call in message.tool_calls:
        run = WORKING.get(call.function.name, lambda **_: "done")
        result = json.dumps(run(**json.loads(call.function.arguments)))
        print(f"Call: {call.function.name}({call.function.arguments}) -> {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
