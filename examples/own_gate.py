"""Adds a gate of your own to the example GatedSSM, trains it, and saves it: python examples/own_gate.py DIR"""

import sys

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import read_twice


class LearnedScale(read_twice.Gate):
    """Lets each token choose each head's decay scale. It starts at 1, so the pretrained model starts as it was."""

    def __init__(self, hidden_size: int, heads: int) -> None:
        super().__init__(hidden_size, heads)
        self.log_scale = nn.Linear(hidden_size, heads, bias=False)
        nn.init.zeros_(self.log_scale.weight)

    def forward(self, x: torch.Tensor, log_gate: torch.Tensor) -> torch.Tensor:
        return log_gate * self.log_scale(x).exp()


read_twice.register("learned_scale", LearnedScale)
folder = read_twice.example_model("gated-ssm")
model = read_twice.GatedSSMForCausalLM.from_pretrained(folder, gate="learned_scale")
ids = AutoTokenizer.from_pretrained(folder)(
    "Package: harlow\nVersion: 2.4-1\nVersion:2.4-1", return_tensors="pt"
).input_ids
print(f"Loss before: {model(ids, labels=ids).loss.item():.2f}")

optimizer = torch.optim.AdamW([weight for name, weight in model.named_parameters() if "token_gate" in name], lr=0.02)
for _ in range(10):
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained(sys.argv[1])

loaded = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
print(f"Loss after training only the gates: {loaded(ids, labels=ids).loss.item():.2f}")
