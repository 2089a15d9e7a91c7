"""Settings of the official JRT format."""

import torch
from conversion_helpers import edited, fields_of, logits
from helpers import close, load_fixture

from read_twice import JRTForCausalLM
from read_twice.conversion import official_jrt
from read_twice.runtime import attention


def test_two_slots_of_one_class_keep_their_own_settings():
    fields = fields_of("jrt-tiny")
    fields["mixer"] = fields["alt_mixer_2"] | {"window_size": 20}
    config = official_jrt.translate(fields).config
    assert [config.for_layer(index).sliding_window for index in (0, 2, 3)] == [11, 5, 11]


def test_interleaved_rotary_positions(tmp_path, monkeypatch):
    found = logits(JRTForCausalLM.from_pretrained(edited(tmp_path, "jrt-tiny", {"rotary_emb_interleaved": True})))

    def interleaved(x, table):
        cos, sin = (part.chunk(2, dim=-1)[1] for part in table)
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.complex(cos, sin)).flatten(-2)

    monkeypatch.setenv("READ_TWICE_BACKEND", "torch")  # a native layer has its own rotation
    monkeypatch.setattr(attention, "rotate", interleaved)
    close(found, logits(load_fixture("jrt-tiny")))
