"""Fine-tunes with LoRA on prompt/completion or chat records: python examples/fine_tune.py MODEL DATA.jsonl OUT"""

import json
import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from read_twice import DataCollatorForSFT

name, data, out = sys.argv[1:]
if Path(out).exists():
    sys.exit(f"{out} already exists; choose another folder.")
records = [json.loads(line) for line in Path(data).read_bytes().splitlines() if line.strip()]
tokenizer = AutoTokenizer.from_pretrained(name)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), LoraConfig(task_type="CAUSAL_LM"))

arguments = TrainingArguments(out, learning_rate=2e-4, save_strategy="no", remove_unused_columns=False)
Trainer(model, arguments, DataCollatorForSFT(tokenizer), train_dataset=records).train()

model.merge_and_unload().save_pretrained(out)
tokenizer.save_pretrained(out)
