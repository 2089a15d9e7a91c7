"""Trains and saves a small Based with a feature map of your own: python examples/own_feature_map.py DIR"""

import sys

import torch
from torch import nn
from transformers import AutoModelForCausalLM

import read_twice


class Hedgehog(read_twice.FeatureMap):
    """A learned map, as in arXiv 2402.04347: the softmax of a projection, beside that of its negative."""

    def __init__(self, heads: int, feature_dim: int) -> None:
        super().__init__(heads, feature_dim)
        self.features = 2 * feature_dim
        self.weight = nn.Parameter(torch.eye(feature_dim).repeat(heads, 1, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = torch.einsum("blhf,hfg->blhg", x, self.weight)
        return torch.cat([projected.softmax(-1), (-projected).softmax(-1)], dim=-1)


read_twice.register("hedgehog", Hedgehog)
torch.manual_seed(0)
sizes = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
model = read_twice.JRTForCausalLM(read_twice.JRTConfig(**sizes, use_encoder=False, feature_map="hedgehog"))

counting = torch.arange(32)[None]
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for _ in range(40):
    model(counting, labels=counting).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained(sys.argv[1])

loaded = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
print("It counts:", loaded.generate(counting[:, :4], max_new_tokens=6)[0].tolist())
