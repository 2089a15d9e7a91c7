"""Asks a converted hybrid and its teacher about a document: beside_the_teacher.py MODEL TEACHER FILE QUESTION..."""

import copy
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from read_twice import JRTCache, jrt_prompt

converted, teacher, path, *questions = sys.argv[1:]
document, tokenizer = Path(path).read_text("utf-8-sig"), AutoTokenizer.from_pretrained(converted)
prompts = [jrt_prompt(tokenizer, document, question, repeats=1)["input_ids"] for question in questions]
shortest = min(prompt.shape[1] for prompt in prompts) - 1
agree = (torch.cat([prompt[:, :shortest] for prompt in prompts]) == prompts[0][:, :shortest]).all(0)
shared = int(agree.cumprod(0).sum())  # the tokens of the document, which is read only once

for name in (converted, teacher):
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    print(f"\n{type(model).__name__} reads {shared:,} tokens of {path} ...", flush=True)
    start, ids = time.perf_counter(), prompts[0][:, :shared]
    with torch.no_grad():
        prefix = {"prefix_lengths": [shared]} if name == converted else {}
        _, (keyword, cache) = model(ids, use_cache=True, logits_to_keep=1, **prefix).items()  # its name varies
    reading, writing, written = time.perf_counter() - start, 0.0, 0
    for question, prompt in zip(questions, prompts, strict=True):
        state, start = {keyword: copy.deepcopy(cache)}, time.perf_counter()
        output = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), **state, max_new_tokens=48, do_sample=False
        )
        answer = output[0, prompt.shape[1] :]
        writing, written = writing + time.perf_counter() - start, written + len(answer)
        print(f"Q: {question}\nA: {' '.join(tokenizer.decode(answer, skip_special_tokens=True).split())}", flush=True)
    if isinstance(cache, JRTCache):
        memory = f"Its state is {cache.nbytes / 1e6:.0f} MB at any length."
    else:
        size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        memory = f"Its cache is {size / 1e6:.0f} MB, and grows by {size / shared / 1e3:.0f} MB every 1,000 tokens."
    print(f"It read {shared / reading:.0f} tokens a second, and answered at {written / writing:.1f}. {memory}")
