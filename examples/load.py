"""Loads a checkpoint and shows that its state does not grow: python examples/load.py JRT_OR_BASED_CHECKPOINT"""

import sys

import torch

from read_twice import JRTCache, JRTForCausalLM

model = JRTForCausalLM.from_pretrained(sys.argv[1])  # ours or official; a folder or a hub id
print(f"{type(model).__name__} with {model.num_parameters():,} parameters")

for length in (10, 1000):
    cache = JRTCache()
    with torch.no_grad():
        model(torch.ones(1, length, dtype=torch.long), prefix_lengths=[length], cache=cache, logits_to_keep=1)
    print(f"after {length} tokens, the state takes {cache.nbytes:,} bytes")
