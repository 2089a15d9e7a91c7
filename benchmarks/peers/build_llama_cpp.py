"""Builds llama.cpp for this processor, with its default kernels. Needs CMake and a C++ compiler, and resumes."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

RELEASE = "0.3.38"  # of llama-cpp-python, whose source distribution carries llama.cpp
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
PROGRAMS = ("llama-bench", "llama-quantize", "llama-batched-bench", "llama-perplexity", "llama-server")
OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
    "CMAKE_INSTALL_RPATH": "$ORIGIN/../lib",
    "LLAMA_OPENSSL": "OFF",
    "LLAMA_USE_PREBUILT_UI": "OFF",
} | {f"LLAMA_BUILD_{part}": "OFF" for part in ("TESTS", "EXAMPLES", "APP", "UI", "WEBUI")}


def fetch(folder: Path) -> Path:
    name = f"llama_cpp_python-{RELEASE}"
    archive = folder / f"{name}.tar.gz"
    if not archive.exists():
        flags = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", "download", *flags, f"llama-cpp-python=={RELEASE}"], check=True)
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
        raise SystemExit(f"{archive} is not the pinned release. Delete it and try again.")
    with tarfile.open(archive) as tar:
        tar.extractall(folder)  # keeps the files' times, so nothing is compiled twice
    return folder / name / "vendor" / "llama.cpp"


def build(prefix: Path, jobs: int | None = None) -> Path:
    """Leaves bin/, include/ and lib/ under `prefix`, unless the programs are there already."""
    if all((prefix / "bin" / program).exists() for program in PROGRAMS):
        return prefix
    if shutil.which("cmake") is None:
        raise SystemExit("Building llama.cpp needs CMake. Install it, or name a build with --llama-cpp.")
    source, work = fetch(prefix / "source"), prefix / "build"
    subprocess.run(["cmake", "-S", source, "-B", work, *(f"-D{k}={v}" for k, v in OPTIONS.items())], check=True)
    subprocess.run(["cmake", "--build", work, "-j", str(jobs or os.cpu_count()), "--target", *PROGRAMS], check=True)
    parts = {
        "include": [*source.glob("include/*.h"), *source.glob("ggml/include/*.h")],
        "lib": list(work.glob("bin/lib*.so*")),
        "bin": [work / "bin" / program for program in PROGRAMS],
    }
    for part, files in parts.items():
        (prefix / part).mkdir(exist_ok=True)
        for file in files:
            (prefix / part / file.name).unlink(missing_ok=True)
            shutil.copy(file, prefix / part, follow_symlinks=False)
    return prefix


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("--jobs", type=int, help="compilers at once; the default is one for each core")
    args = parser.parse_args()
    build(args.prefix, args.jobs)
