"""Files written by a release must keep opening. Never regenerate what is in tests/released."""

import functools
import importlib
import json
import shutil
from dataclasses import astuple

import pytest
import torch
from document_helpers import pdf
from helpers import ROOT, byte_tokenizer, close
from peft import PeftModel
from safetensors.torch import load_file
from selection_helpers import fact, tiny_embedder
from transformers import AutoModelForCausalLM

from read_twice import GatedSSMForCausalLM, Passage, Reader
from read_twice.cli.main import main
from read_twice.conversion.loading import load_model, with_adapters
from read_twice.conversion.source import Source

BEFORE_4 = ROOT / "tests" / "released" / "before-format-4"
RELEASED = sorted(path.parent for path in (ROOT / "tests" / "released").glob("*/state.safetensors"))


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
@torch.no_grad()
def test_checkpoints_and_states_still_open(folder):
    model, expected = AutoModelForCausalLM.from_pretrained(folder), load_file(folder / "expected.safetensors")
    ids, cache = expected["input_ids"], model.cache_class.load(folder / "state.safetensors")
    tolerance = 1e-2 if getattr(model.config, "window_dtype", None) else 1e-4  # a key may round the other way
    close(model(ids, prefix_lengths=[6]).logits, expected["logits"], tolerance)
    close(model(ids[:, 9:], cache=cache.copy()).logits, expected["logits"][:, 9:], tolerance)
    continued = model.generate(ids, cache=cache, max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    close(continued.logits[0], expected["logits"][:, -1], tolerance)


@pytest.mark.parametrize("has_trained_gates", [False, True])
@torch.no_grad()
def test_an_adapter_with_a_decay_scale_still_opens(has_trained_gates, tmp_path):
    base = ROOT / "tests" / "released" / "gated_ssm-v1"
    folder, expected = base / "adapter", load_file(base / "adapter" / "expected.safetensors")["logits"]
    if has_trained_gates:
        folder = BEFORE_4 / "adapter-trained-gates"
        expected = load_file(BEFORE_4 / "expected.safetensors")[folder.name]
    unscaled = functools.partial(AutoModelForCausalLM.from_pretrained, base)
    ids = load_file(base / "expected.safetensors")["input_ids"]

    model = PeftModel.from_pretrained(unscaled(), folder)
    model.save_pretrained(tmp_path)
    merged = with_adapters(unscaled(), [Source(str(folder))])
    for each in (model, PeftModel.from_pretrained(unscaled(), tmp_path), merged):
        close(each(ids).logits, expected)
    with model.disable_adapter():
        close(model(ids).logits, unscaled()(ids).logits)
    with pytest.raises(ValueError, match=r"PeftModel\.from_pretrained"):
        unscaled().load_adapter(str(folder))


def test_an_adapter_that_turned_left_padding_off_still_does():
    base = AutoModelForCausalLM.from_pretrained(BEFORE_4.parent / "jrt-v1")
    base.generation_config.prefix_strategy = "left_pad"
    ids = load_file(BEFORE_4.parent / "jrt-v1" / "expected.safetensors")["input_ids"][:, :5]
    model = PeftModel.from_pretrained(base, BEFORE_4 / "adapter-unpadded")
    output = model.generate(input_ids=ids, max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    close(output.logits[0], load_file(BEFORE_4 / "expected.safetensors")["adapter-unpadded"])


@torch.no_grad()
def test_the_state_of_a_model_that_selected_still_opens_after_the_model_is_saved_again(tmp_path):
    AutoModelForCausalLM.from_pretrained(BEFORE_4.parent / "jrt-slots-v2").save_pretrained(tmp_path)
    for folder in (BEFORE_4.parent / "jrt-slots-v2", tmp_path):
        model = AutoModelForCausalLM.from_pretrained(folder)
        cache = model.cache_class.load(BEFORE_4 / "selected-state.safetensors")
        found = model(torch.tensor([[5, 6, 7]]), cache=cache).logits
        close(found, load_file(BEFORE_4 / "expected.safetensors")["selected-state"])


def test_an_index_with_heads_keeps_its_embedders_keys_and_opens_with_any_model():
    path = BEFORE_4 / "index-heads-embedder.safetensors"
    model = AutoModelForCausalLM.from_pretrained(BEFORE_4.parent / "ssm-text")
    reader = Reader.load(path, model, byte_tokenizer(chat=True), embedder=tiny_embedder())
    assert [source.text for source in reader.ask("Which code has Bianca?", max_new_tokens=1).sources] == [
        fact("Bianca")
    ]
    with pytest.raises(ValueError, match="another embedder"):
        Reader.load(path, model, byte_tokenizer(chat=True), embedder=tiny_embedder(("embedding", "vector")[::-1]))


@pytest.mark.parametrize("name", ["gated_ssm", "jrt", "jrt-hybrid"])
@torch.no_grad()
def test_states_of_version_two_still_open(name):
    folder = ROOT / "tests" / "released"
    model = AutoModelForCausalLM.from_pretrained(folder / f"{name}-v1")
    expected = load_file(folder / f"{name}-v1" / "expected.safetensors")
    cache = model.cache_class.load(folder / "states" / f"{name}-v2.safetensors")
    close(model(expected["input_ids"][:, 9:], cache=cache).logits, expected["logits"][:, 9:])


def test_a_model_that_selects_and_its_skimmed_documents_still_open():
    folder = ROOT / "tests" / "released" / "jrt-slots-v2"
    model, expected = AutoModelForCausalLM.from_pretrained(folder), json.loads((folder / "expected.json").read_text())
    close(model(torch.tensor([expected["input_ids"]])).logits[0, -1], torch.tensor(expected["logits"]))
    reader = Reader.load(folder / "skim.safetensors", model, byte_tokenizer(chat=True), expected["document"])
    assert astuple(reader.ask("Which code has Bianca?", max_new_tokens=1).sources[0])[:3] == tuple(expected["source"])


def test_skimmed_documents_with_pages_still_open():
    folder = ROOT / "tests" / "released"
    model = AutoModelForCausalLM.from_pretrained(folder / "jrt-slots-v2")
    reader = Reader.load(folder / "states" / "skim-v2.safetensors", model, byte_tokenizer(chat=True))
    (source,) = reader.ask("Which code has Bianca?", max_new_tokens=1).sources
    assert source == Passage("Bianca has code 107.", "codes.pdf", 1, 2, stale="missing")


@pytest.mark.parametrize(("backend", "tolerance"), [("torch", 1e-4), ("cpu", 5e-2)], indirect=["backend"])
@torch.no_grad()
def test_a_quantised_checkpoint_still_opens(backend, tolerance):
    """Its head has eight bits, and its projections four."""
    folder = ROOT / "tests" / "released" / "gated_ssm-int4-v2"
    expected = load_file(folder / "expected.safetensors")
    close(AutoModelForCausalLM.from_pretrained(folder)(expected["input_ids"]).logits, expected["logits"], tolerance)


@pytest.mark.parametrize("kind", [AutoModelForCausalLM, GatedSSMForCausalLM])
def test_the_state_of_one_of_transformers_hybrids_still_opens(kind):
    folder, seen = ROOT / "tests" / "released" / "granite-state-v1", []
    model, expected = kind.from_pretrained(folder), json.loads((folder / "expected.json").read_text())
    reader = Reader.load(folder / "reader.safetensors", model, byte_tokenizer(chat=True), expected["document"])
    reader.ask(expected["question"], max_new_tokens=1, logits_processor=[lambda _, x: seen.append(x[0]) or x])
    close(seen[0], torch.tensor(expected["logits"]))


@pytest.mark.parametrize(
    ("name", "model_name"),
    [("index-v3", "jrt-slots-v2"), ("hybrid-v2", "granite-state-v1"), ("state-header-v1", "ssm-text")],
)
def test_a_readers_file_with_a_header_still_opens(name, model_name):
    folder, seen = ROOT / "tests" / "released", []
    model = load_model(str(folder / model_name))
    path, expected = folder / "readers" / f"{name}.safetensors", load_file(folder / "readers" / "expected.safetensors")
    reader = Reader.load(path, model, byte_tokenizer(chat=True), (folder / "readers" / "document.txt").read_text())
    reader.ask("Which code has Bianca?", max_new_tokens=1, logits_processor=[lambda _, x: seen.append(x[0, :259]) or x])
    close(seen[0], expected[name])


@pytest.mark.parametrize(
    ("name", "model_name"),
    [("index-bm25", "ssm-text"), ("hybrid-header-v2", "granite-state-v1"), ("state-header-v2", "ssm-text")],
)
def test_a_readers_file_with_a_shelf_still_opens(name, model_name):
    model, seen = load_model(str(BEFORE_4.parent / model_name)), []
    reader = Reader.load(BEFORE_4 / f"{name}.safetensors", model, byte_tokenizer(chat=True))
    reader.ask("Which code has Bianca?", max_new_tokens=1, logits_processor=[lambda _, x: seen.append(x[0, :259]) or x])
    close(seen[0], load_file(BEFORE_4 / "expected.safetensors")[name])


def test_a_hybrid_in_our_format_and_its_readers_file_still_open():
    folder, seen = BEFORE_4.parent / "gated_ssm-hybrid-v4", []
    reader = Reader.load(folder / "reader-v3.safetensors", load_model(str(folder)), byte_tokenizer(chat=True))
    reader.ask("Which code has Bianca?", max_new_tokens=1, logits_processor=[lambda _, x: seen.append(x[0, :259]) or x])
    close(seen[0], load_file(folder / "expected.safetensors")["reader"])


@pytest.mark.filterwarnings("ignore:The model runs in Python")
@torch.no_grad()
def test_a_checkpoint_with_parts_of_its_own_still_opens(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    folder = BEFORE_4.parent / "custom-code-v4"
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    expected = load_file(folder / "expected.safetensors")
    cache = model.cache_class.load(folder / "own-state.safetensors")
    close(model(expected["input_ids"][:, 9:], cache=cache).logits, expected["logits"][:, 9:])


def test_an_index_with_headings_and_a_shelf_still_opens():
    folder = ROOT / "tests" / "released"
    model = AutoModelForCausalLM.from_pretrained(folder / "jrt-slots-v2")
    with pytest.warns(UserWarning, match=r"codes\.md is missing"):
        reader = Reader.load(folder / "readers" / "index-v4.safetensors", model, byte_tokenizer(chat=True))
    sources = reader.ask("Which code has Bianca?", max_new_tokens=1).sources
    assert reader.documents == ["codes.md"]
    assert ("It has code 107.", "codes.md\n# Bianca") in [(source.text, source.context) for source in sources]


def test_an_index_that_moves_with_its_files_still_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "released" / "index-v5", tmp_path / "copy")
    model = AutoModelForCausalLM.from_pretrained(BEFORE_4.parent / "ssm-text")
    reader = Reader.load(folder / "index.safetensors", model, byte_tokenizer(chat=True))
    assert reader.ask("Which code has Bianca?", max_new_tokens=1).sources[0].text == "name: Bianca; code: 107"
    (folder / "files" / "codes.csv").write_text("name,code\nBianca,5")
    assert (reader.refresh(), reader.stale) == (["files/codes.csv"], {})


@pytest.mark.parametrize(
    ("path", "name"), [("readers/index-v4.safetensors", "codes.md"), ("states/skim-v2.safetensors", "codes.pdf")]
)
def test_an_earlier_index_follows_the_files_that_it_names(path, name, tmp_path, monkeypatch):
    pytest.importorskip("pypdfium2")
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(pdf("Bianca has code 5.") if "pdf" in name else b"Bianca has code 5.")
    model = AutoModelForCausalLM.from_pretrained(BEFORE_4.parent / "jrt-slots-v2")
    reader = Reader.load(shutil.copy(BEFORE_4.parent / path, tmp_path), model, byte_tokenizer(chat=True))
    assert reader.ask("Which code has Bianca?", max_new_tokens=1).sources[0].text == "Bianca has code 5."


def test_a_state_without_a_header_opens_once_its_system_message_is_named():
    folder = ROOT / "tests" / "released"
    model, text = (
        AutoModelForCausalLM.from_pretrained(folder / "ssm-text"),
        (folder / "readers/document.txt").read_text(),
    )
    arguments = folder / "readers" / "state-without-header.safetensors", model, byte_tokenizer(chat=True), text
    with pytest.raises(ValueError, match="saved with `system`"):
        Reader.load(*arguments)
    fresh, options = Reader(*arguments[1:], system="Be brief."), {"repeats": 2, "max_new_tokens": 4}
    assert Reader.load(*arguments, system="Be brief.").ask("Who?", **options) == fresh.ask("Who?", **options)


def test_an_experiments_folder_still_opens(tmp_path):
    """Its scores are those of untrained models."""
    released = ROOT / "tests" / "released" / "set-disjointness-v1"
    folder = shutil.copytree(released, tmp_path / "out", ignore=shutil.ignore_patterns("results.json", "report.md"))
    assert main(["experiment", "set-disjointness", "--out", str(folder)]) == 0
    assert json.loads((folder / "results.json").read_text()) == json.loads((released / "results.json").read_text())
    assert (folder / "report.md").read_text() == (released / "report.md").read_text()


def test_benchmark_results_of_both_versions_are_reported(monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr("sys.argv", ["report.py", str(ROOT / "tests" / "released" / "benchmark-results.jsonl")])
    importlib.import_module("benchmarks.speed.report").main()
    report = capsys.readouterr().out
    assert "batch 8 decode, after 128 | int8 | 119 | 66.5 | 1.78 |" in report
    assert "decode, after 512 | int8 | 89.1 | 59.6 | 1.63 (1.16 to 1.73) |" in report
