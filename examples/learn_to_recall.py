"""Trains a small JRT to look up values in its prompt, saves it, reloads it, and generates. About a minute on a CPU.

A prompt is eight key-value pairs, drawn anew each time, so the answers cannot be memorised. The model has no softmax
attention: whatever it recalls has come through its constant-size state.
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM

from read_twice import JRTConfig, JRTForCausalLM

SYMBOLS, PAIRS, STEPS, BATCH = 26, 8, 700, 48


def draw(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Key-value pairs, and the same pairs in another order. Keys are ids 0 to 25, and values 26 to 51."""
    keys = torch.rand(count, SYMBOLS).argsort()[:, :PAIRS]
    pairs = torch.stack([keys, SYMBOLS + torch.randint(SYMBOLS, keys.shape)], dim=2)
    shuffled = pairs[torch.arange(count)[:, None], torch.rand(count, PAIRS).argsort()]
    return pairs.flatten(1), shuffled.flatten(1)


def train() -> JRTForCausalLM:
    config = JRTConfig(
        vocab_size=2 * SYMBOLS,
        hidden_size=64,
        intermediate_size=0,
        num_hidden_layers=2,
        layer_types=["conv", "linear_attention"],
        linear_num_heads=2,
        feature_dim=16,
        encoder_length=None,
        initializer_range=0.1,
    )
    model = JRTForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS, pct_start=0.1)
    for step in range(1, STEPS + 1):
        ids = torch.cat(draw(BATCH), dim=1)
        labels = ids.masked_fill(ids < SYMBOLS, -100)
        labels[:, : 2 * PAIRS] = -100  # the prefix ends before the first label: the pairs and the first key asked
        loss = model(ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"step {step}/{STEPS}: loss {loss.item():.3f}", flush=True)
    return model


def spell(ids: list[int]) -> str:
    return " ".join(chr(ord("A") + i) if i < SYMBOLS else str(i - SYMBOLS) for i in ids)


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train().save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder)
        pairs, asked = draw(500)
        answers = model.generate(torch.cat([pairs, asked[:, :1]], dim=1), max_new_tokens=1)[:, -1]
    for row in range(3):
        key, value = asked[row, :2].tolist()
        print(f"{spell(pairs[row].tolist())} | {spell([key])}? {spell([int(answers[row])])} (true: {spell([value])})")
    right = int((answers == asked[:, 1]).sum())
    print(f"{right} of {len(answers)} new prompts answered correctly after saving and reloading.")
    if right < 0.95 * len(answers):
        sys.exit("The model did not learn to recall.")


if __name__ == "__main__":
    main()
