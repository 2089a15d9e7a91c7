"""The code beside a saved model's weights. test_upload.py runs it where the package is absent."""

import json
import subprocess
import sys

import pytest
from helpers import tiny

from read_twice.conversion import remote_code


@pytest.mark.parametrize(("kind", "name"), [("jrt", "jrt"), ("ssm", "gated_ssm")])
def test_a_folder_holds_five_files_of_code_with_no_undefined_name(kind, name, tmp_path):
    (tmp_path / "read_twice_notes.py").write_text("# The user's own.\n")
    tiny(kind).save_pretrained(tmp_path)
    generated = {f"{part}_{name}.py" for part in ("configuration", "modeling", "runtime", "kernels", "triton")}
    assert {path.name for path in tmp_path.glob("*.py")} == generated | {"read_twice_notes.py"}
    assert len((tmp_path / f"modeling_{name}.py").read_text().splitlines()) < 800
    classes = json.loads((tmp_path / "config.json").read_text())["auto_map"]
    assert classes["AutoConfig"].startswith(f"configuration_{name}.")
    assert classes["AutoModelForCausalLM"].startswith(f"modeling_{name}.")
    pytest.importorskip("ruff")
    subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821,F811", tmp_path], check=True)


def test_two_meanings_of_one_name_are_refused():
    with pytest.raises(RuntimeError, match=r"`\w+` clashes in kernels_jrt.py"):
        modules = ["read_twice.kernels.prefix_attention.op", "read_twice.kernels.ssd_scan.op"]
        remote_code._joined("kernels_jrt", {module: remote_code._take_apart(module) for module in modules}, "jrt")


@pytest.mark.parametrize(("kind", "others"), [("jrt", "GatedSSMConfig"), ("ssm", "JRTConfig")])
def test_a_folder_holds_nothing_that_its_model_never_names(kind, others, tmp_path):
    tiny(kind).save_pretrained(tmp_path)
    code = "".join(path.read_text() for path in tmp_path.glob("*.py"))
    assert f"class {others}(" not in code
    assert "def append_line(" not in code  # which shares a module with what saves a state
    assert code.count(".register_fake\n") == code.count("@torch.library.custom_op(") > 0
