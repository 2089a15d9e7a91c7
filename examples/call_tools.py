"""Has a model pick among two hundred tools, and call them: call_tools.py MODEL"""

import sys
import time

from many_tools import TOOLS
from transformers import AutoModelForCausalLM, AutoTokenizer

from read_twice import Toolbox

REQUESTS = [
    "Archive invoice 731, please.",
    "What's the weather in Lisbon and in Oslo?",
    "Good morning!",
]

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
toolbox = Toolbox(model, AutoTokenizer.from_pretrained(sys.argv[1]), TOOLS)
print(f"\nThere are {len(TOOLS)} tools.")
for request in REQUESTS:
    start = time.perf_counter()
    reply = toolbox.call(request, max_new_tokens=64)
    calls = [f"{name}({', '.join(f'{key}={value!r}' for key, value in given.items())})" for name, given in reply.calls]
    print(f"\nQ: {request}\nA: {' '.join([*calls, *reply.text.splitlines()])}  ({time.perf_counter() - start:.1f} s)")
    print(f"   Shown: {', '.join(reply.shown) or 'none'}", flush=True)
