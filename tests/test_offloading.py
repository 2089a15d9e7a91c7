"""Models whose weights accelerate keeps on disk."""

import torch
from helpers import tokens


@torch.no_grad()
def test_offloading_to_disk(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    places = {f"model.layers.{index}": "disk" for index in range(model.config.num_hidden_layers)}
    places |= {"model.embed_tokens": "cpu", "model.norm": "disk", "lm_head": "cpu"}
    offloaded = type(model).from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload")
    assert offloaded.model.norm.weight.is_meta
    ids = tokens(1, 6).repeat(1, 2)
    expected = model.generate(ids, max_new_tokens=6)
    assert torch.equal(offloaded.generate(ids, max_new_tokens=6, prompt_lookup_num_tokens=3), expected)
    cache = offloaded(ids, prefix_lengths=[12]).cache
    assert torch.equal(model.generate(ids, cache=cache, max_new_tokens=6), expected)
