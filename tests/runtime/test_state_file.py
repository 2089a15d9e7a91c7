"""A saved state comes back whole, or is refused with a message that names the file."""

import json
import random

import pytest
import torch
from helpers import ROOT, close, tiny, tokens
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from read_twice import GatedSSMCache, JRTCache
from read_twice.runtime.state_file import STATE_VERSION

IDS = tokens(2, 14)


def saved(model, path, length=10):
    model(IDS[:, :length], prefix_lengths=[8, 3]).cache.save(path, overwrite=True)
    return path


def as_version_one(path, change=lambda tensors, metadata: None):
    """Rewrites a state as the first release wrote them, with no checksum."""
    with safe_open(path, "pt") as file:
        metadata = {name: value for name, value in file.metadata().items() if name not in ("checksum", "state_kinds")}
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors, metadata)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata | {"version": "1"})
    return path


def test_a_saved_state_continues_in_a_reloaded_model(model, tmp_path):
    path = saved(model, tmp_path / "state.safetensors")
    model.save_pretrained(tmp_path / "model")
    cache = model.cache_class.load(path)
    assert cache.get_seq_length() == 10
    found = type(model).from_pretrained(tmp_path / "model")(IDS[:, 10:], cache=cache).logits
    close(found, model(IDS, prefix_lengths=[8, 3]).logits[:, 10:])


def test_a_state_with_empty_tensors_is_saved(tmp_path):
    model = tiny("hybrid", num_sink_tokens=0, layer_overrides=None, sliding_window=1)
    cache = JRTCache.load(saved(model, tmp_path / "state"))
    close(model(IDS[:, 10:], cache=cache).logits, model(IDS, prefix_lengths=[8, 3]).logits[:, 10:])


def test_saving_overwrites_nothing_unasked(tmp_path):
    model, path = tiny("jrt"), tmp_path / "state"
    cache = JRTCache.load(saved(model, path))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        cache.save(path)
    assert JRTCache.load(saved(model, path, 12)).get_seq_length() == 12
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match="empty"):
        JRTCache().save(tmp_path / "empty")


def test_other_files_are_named(tmp_path):
    path = saved(tiny("jrt"), tmp_path / "state")
    whole = path.read_bytes()
    with pytest.raises(ValueError, match="jrt model"):
        GatedSSMCache.load(path)
    for content, message in (
        (whole[:-9], "truncated"),
        (whole[:-2000] + bytes(2000), "checksum"),
        (whole.replace(f'"version":"{STATE_VERSION}"'.encode(), b'"version":"9"'), "Upgrade"),
        (whole.replace(f'"version":"{STATE_VERSION}"'.encode(), b'"version":"1"'), "checksum"),
        (whole.replace(b'"checksum"', b'"checksun"'), "checksum"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            JRTCache.load(path)
    save_file({"weight": torch.zeros(1)}, path)
    with pytest.raises(ValueError, match="not a saved state"):
        JRTCache.load(path)
    with pytest.raises(IsADirectoryError, match="is a folder"):
        JRTCache.load(ROOT / "tests")


def test_any_changed_bit_is_refused(tmp_path):
    path, rng = saved(tiny("hybrid"), tmp_path / "state"), random.Random(0)
    whole = path.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    for place in [*rng.sample(range(header - 8), 150), *rng.sample(range(header, len(whole)), 50)]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :])
        with pytest.raises(ValueError, match="state"):
            JRTCache.load(path)


def replacing(name, change):
    return lambda tensors, _: tensors.update({name: change(tensors.get(name))})


def with_sizes(text):
    return lambda _, metadata: metadata.update(state_sizes=text)


def without_the_last_layer(tensors, metadata):
    metadata["state_sizes"] = json.dumps(json.loads(metadata["state_sizes"])[:-1])
    del tensors["layers.3.0"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors, _: tensors.update({name: tensors[name][:, 1:] for name in ("layers.2.0", "layers.2.1")}),
        lambda tensors, _: tensors.pop("layers.1.0"),
        lambda _, metadata: metadata.pop("state_sizes"),
        without_the_last_layer,
        replacing("layers.0.0", lambda tail: tail[..., 1:]),
        replacing("layers.1.0", lambda sums: sums[:1]),
        replacing("layers.1.1", lambda norms: norms.half()),
        replacing("layers.9.0", lambda _: torch.zeros(2, 3)),
        replacing("last_hidden", lambda hidden: hidden[:, 1:]),
        replacing("positions", lambda positions: -positions),
        replacing("positions", lambda positions: positions[0]),
        replacing("history.columns", lambda columns: columns[:0]),
        *map(with_sizes, ["", "7", "[]", '["a"]', "[1, 1, 2, 1]", "[null]"]),
    ],
)
def test_a_file_without_a_checksum_must_still_fit_its_model(damage, tmp_path):
    model = tiny("jrt")
    path = as_version_one(saved(model, tmp_path / "state"), damage)
    with pytest.raises(ValueError, match="damaged"):
        model(IDS[:, 10:], cache=JRTCache.load(path))
