"""Reads files once, and answers questions with their sources: ask_a_long_document.py MODEL [PATH QUESTION...]

Without a path, it reads a folder of a licence, a manual page of ours, a module and a chapter of the Python reference.
"""

import resource
import sched
import shutil
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from read_twice import JRTForCausalLM, Reader

QUESTIONS = [
    "What is the range of the code points in a string?",
    "what does scheduler.cancel raise if the event isn't queued",
    "How much does shipping to Germany cost?",
]


def fill(folder: str) -> Path:
    root = Path(__file__).parents[1]
    for file in (root / "LICENSE", root / "docs" / "concepts.md", sched.__file__):
        shutil.copy(file, folder)
    Path(folder, "python-types.txt").write_text(topics["types"], "utf-8")
    return Path(folder)


name, *own = sys.argv[1:]
model = JRTForCausalLM.from_pretrained(name, dtype="float32")
start = time.perf_counter()
folder = tempfile.TemporaryDirectory()  # it stays to the end, since the reader follows its files
reader = Reader(model, AutoTokenizer.from_pretrained(name), Path(own[0]) if own else fill(folder.name))
print(f"Read {reader.tokens:,} tokens in {time.perf_counter() - start:.0f} s, and kept {reader.nbytes / 1e6:.0f} MB.")

for question in own[1:] or QUESTIONS:
    start = time.perf_counter()
    answer = reader.ask(question, max_new_tokens=48)
    text = " ".join(answer.text.split()) if answer.found else answer.reason
    print(f"\nQ: {question}\nA: {text}  ({time.perf_counter() - start:.1f} s)")
    for source in answer.sources if answer.found else ():
        print(f"   [{Path(source.document).name}:{source.line}] {textwrap.shorten(source.text, 100)}", flush=True)

unit = 1 if sys.platform == "darwin" else 1024
peak, weights = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, model.get_memory_footprint()
print(f"\nA question about a fact reads at most {model.config.slots:,} tokens.")
print(f"Peak memory: {peak / 1e9:.1f} GB, of which {weights / 1e9:.1f} GB are the weights.")
