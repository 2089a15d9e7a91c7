"""Asks any causal language model a question, read once and read twice: python examples/generate.py MODEL"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from read_twice import jrt_prompt

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
document = "The ferry leaves the north pier at 7:40. On Sundays it leaves the south pier instead, at 9:15."

for repeats in (1, 2):
    inputs = jrt_prompt(tokenizer, document, "When does the ferry leave on Sundays?", repeats)
    output = model.generate(**inputs, max_new_tokens=32)
    answer = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"Read {repeats} time(s): {answer}")
