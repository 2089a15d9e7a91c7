"""The package's shape: one-way imports, a light import, and a wheel that works without a compiler."""

import ast
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from helpers import FIXTURES, ROOT, byte_tokenizer
from selection_helpers import SLOTS, byte_teacher, document, fact, question

ORDER = [
    "support", "configuration", "kernels", "runtime", "modeling_jrt", "modeling_gated_ssm",
    "text", "training", "conversion", "documents", "tools", "server", "studies", "cli",
]  # fmt: skip
PACKAGE = ROOT / "src" / "read_twice"


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, check=True, text=True, errors="replace", stdout=subprocess.PIPE, **options).stdout


def test_a_folder_imports_only_folders_above_it():
    files = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE]
    assert files
    for path in files:
        folder = path.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("read_twice") for alias in node.names), path
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                root, *parts = node.module.split(".")
                if root == "read_twice":
                    assert ORDER.index(parts[0] if parts else "cli") <= ORDER.index(folder), (path, node.module)


FROM_THE_WHEEL = """
import sys, warnings
sys.modules["triton"] = None
site, helpers, official, slots, question = sys.argv[1:]
sys.path[:0] = site, helpers
import peft, torch
patchable = [peft.PeftModel, peft.tuners.tuners_utils.BaseTuner]
before = [dict(vars(owner)) for owner in patchable]
import read_twice
assert before == [dict(vars(owner)) for owner in patchable] and "sentence_transformers" not in sys.modules
banned = "read_twice.cli read_twice.studies read_twice.kernels.triton matplotlib datasets trl bm25s pypdfium2".split()
loaded = [name for name in sys.modules if name.startswith(tuple(banned))]
assert "read_twice.runtime.cache" in sys.modules and not loaded, f"importing loads commands or options: {loaded}"
from read_twice.cli.main import main
assert read_twice.__file__.startswith(site)

with warnings.catch_warnings(record=True) as caught:
    model = read_twice.JRTForCausalLM.from_pretrained(official)
    print(model.generate(torch.tensor([[5, 6]]), max_new_tokens=5).shape[1], *(w.message for w in caught))
assert main(["convert", "teacher", "converted", "--slots", slots]) == 0
flags = ["--context", "codes.txt", "--question", question, "--sources", "--max-new-tokens", "2", "--embedder", "none"]
assert main(["ask", "converted", *flags]) == 0
"""


def files_under(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_without_a_compiler_converts_and_answers_without_triton(tmp_path):
    pytest.importorskip("build")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", "MANIFEST.in"):
        shutil.copy(ROOT / name, source)
    sources = files_under(source / "src")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]  # the sdist comes first
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"CC": "false", "CXX": "false"})
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        assert sources - {name.partition("/src/")[2] for name in sdist.getnames()} == set()
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {name for name in sources if "/csrc/" not in name} - files_under(site) == set()

    for part in (byte_teacher(), byte_tokenizer(chat=True)):
        part.save_pretrained(tmp_path / "teacher")
    (tmp_path / "codes.txt").write_text(document())
    arguments = [site, ROOT / "tests" / "common", FIXTURES / "jrt-tiny", SLOTS, question("Hana")]
    printed = python(FROM_THE_WHEEL, *map(str, arguments), cwd=tmp_path)
    assert printed.startswith("7 prefix linear attention runs on the slower torch path")
    assert "codes.txt" in printed
    assert fact("Hana") in printed
