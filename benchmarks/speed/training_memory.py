"""The memory that one training step adds to a small model, at 2,048 and 20,480 tokens: training_memory.py RESULTS"""

import sys
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness import Harness
from read_twice import DataCollatorForJRT, GatedSSMConfig, JRTConfig

SHAPE = {"vocab_size": 4104, "hidden_size": 192, "num_hidden_layers": 5}
CONFIGS = {
    "JRT": JRTConfig(**SHAPE, num_attention_heads=3, encoder_length=None, mask_token_id=4103),
    "GatedSSM": GatedSSMConfig(**SHAPE, state_size=64),
}


def step(model: torch.nn.Module, length: int) -> None:
    collator = DataCollatorForJRT(model.config, prefix_length=length // 2)
    model(**collator([{"input_ids": torch.randint(4096, (length,))}])).loss.backward()
    model.zero_grad()


if __name__ == "__main__":
    bench = Harness(Path(sys.argv[1]), torch.device("cpu"))
    models = {name: AutoModelForCausalLM.from_config(config).train() for name, config in CONFIGS.items()}
    for length in (2048, 20480):
        if bench.wants(work="small training step", batch=1, length=length):
            bench.compare({name: partial(step, model, length) for name, model in models.items()}, rounds=0)
