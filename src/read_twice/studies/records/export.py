"""Writes a trained model as the package ships it: weights, tokenizer and card, without a copy of the code."""

import json
import shutil
from pathlib import Path

from read_twice.studies.records.report import Outcome, shipped_table
from read_twice.support.files import staged
from read_twice.support.settings import write_json

FILES = ("model.safetensors", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
CARD = """\
---
license: apache-2.0
library_name: transformers
pipeline_tag: text-generation
tags:
- read-twice
---

# read-twice's example model `{name}`

**This is a demonstration, and it knows no language.** It copies a field's value out of a record, and its answer to
anything else is nonsense. It has {parameters:,} parameters and a state of {kilobytes} kB.
`read-twice train-examples` trained it on invented {material} only.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

from read_twice import example_model, jrt_prompt

folder = example_model("{name}")
model = AutoModelForCausalLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)
inputs = jrt_prompt(tokenizer, "Name: harlow\\nVersion: 2.4", "Version?", cue="Version:", repeats={repeats})
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=24)[0]))
```

Exact answers about real records, in percent, on {questions:,} questions:

{table}{calls}"""
CALLS = """
It also writes calls when `Toolbox` shows it a tool or a few. Their values are mostly wrong, so never run one.
"""


def export(trained: Path, target: Path, outcome: Outcome, calls_tools: bool) -> None:
    """Writes `target`, whose name is the model's, from the folder that `Trainer` left."""
    config = json.loads((trained / "config.json").read_bytes())
    del config["auto_map"]
    card = CARD.format(
        name=target.name,
        parameters=outcome.parameters,
        kilobytes=round((outcome.state_bytes or 0) / 1000),
        material="records and tool calls" if calls_tools else "records",
        repeats=max(outcome.real),
        questions=len(outcome.pooled(1)),
        table=shipped_table({target.name: outcome}),
        calls=CALLS if calls_tools else "",
    )
    with staged(target) as draft:
        draft.mkdir()
        for name in FILES:
            shutil.copyfile(trained / name, draft / name)
        write_json(draft / "config.json", config)
        (draft / "README.md").write_text(card, "utf-8")
