"""Uploads a self-contained repository, after `hf auth login`: python examples/push.py MODEL YOUR_NAME/REPOSITORY"""

import sys

from transformers import AutoModelForCausalLM

import read_twice  # noqa: F401 (registers the models)

name, repository = sys.argv[1:]
print(AutoModelForCausalLM.from_pretrained(name).push_to_hub(repository))  # with its code, tokenizer and a model card
