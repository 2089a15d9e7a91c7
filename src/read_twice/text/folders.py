"""Which files a folder gives: all but hidden and generated ones, secrets, and those that git ignores."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from pathspec import GitIgnoreSpec

from read_twice.support.checks import require

MAX_FILES = 20_000  # in a folder, skipped ones included
GENERATED_FOLDERS = ("node_modules", "__pycache__", "site-packages")
SECRETS = "that hold secrets"
SECRET_NAME = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)\w*|.*\.(pem|key|ppk|p12|pfx|jks|keystore|kdbx|env|tfstate|tfvars|secrets?)"
    r"|(.*[_.-])?(credentials?|secrets?|passwords?|api[_-]?keys?)(\.(txt|json|ya?ml|toml|ini|cfg|conf|csv|properties))?"
    r"|(token|client_secret.*)\.(txt|json)|htpasswd|kubeconfig|netrc|pgpass|shadow",
    re.IGNORECASE,
)
SECRET_TEXT = re.compile(  # a private key, or a token of AWS, GitHub, Slack, Stripe, Hugging Face, OpenAI or Anthropic
    r"PRIVATE KEY( BLOCK)?-----(\s|\\n)+([\w+/]{20}|[\w-]+: )"
    r"|\b(AKIA(?!\w*EXAMPLE)[0-9A-Z]{16}|gh[pousr]_[A-Za-z0-9]{36}"
    r"|github_pat_\w{40}|xox[bp]-\d{8}|sk_live_\w{20}|hf_[A-Za-z]{34}\b|sk-(proj-|ant-)[\w-]{40}|sk-[A-Za-z0-9]{40})"
)

Rules = list[tuple[Path, GitIgnoreSpec]]  # each .gitignore with its folder, the outermost first
Skipped = dict[str, list[Path]]  # by the reason


def list_folder(folder: Path, unwanted: Collection[str]) -> tuple[list[Path], Skipped]:
    """The files to try, at any depth and in order, and what is skipped. `unwanted` are resolved paths."""
    found: list[Path] = []
    skipped: Skipped = {}
    waiting = [(folder, folder.resolve(), _rules_above(folder.resolve()))]
    count = 0
    while waiting:
        place, real, rules = waiting.pop()
        rules = rules + _rules_in(real)
        for path in place.iterdir():
            count += 1
            require(count <= MAX_FILES, f"{folder} holds more than {MAX_FILES:,} files; name a folder inside it.")
            if reason := _reason_to_skip(real / path.name, rules, unwanted):
                skipped.setdefault(reason, []).append(path)
            elif path.is_dir():
                waiting.append((path, real / path.name, rules))
            else:
                found.append(path)
    return sorted(found), skipped


def _rules_in(folder: Path) -> Rules:
    file = folder / ".gitignore"
    if not os.path.isfile(file):
        return []
    try:
        return [(folder, GitIgnoreSpec.from_lines(file.read_text("utf-8-sig", "replace").splitlines()))]
    except ValueError as error:
        raise ValueError(f"{file} has a pattern that cannot be read ({error}). Mend it.") from None


def _rules_above(folder: Path) -> Rules:
    """Those of the repository around a folder. A folder that they ignore was named on purpose, so then none."""
    root = next((place for place in (folder, *folder.parents) if os.path.exists(place / ".git")), folder)
    rules = [rule for parent in reversed(folder.parents) if parent.is_relative_to(root) for rule in _rules_in(parent)]
    return [] if _is_ignored(folder, rules, is_folder=True) else rules


def _is_ignored(path: Path, rules: Rules, is_folder: bool) -> bool:
    verdicts = (spec.check_file(path.relative_to(top).as_posix() + "/" * is_folder) for top, spec in reversed(rules))
    return next((verdict.include for verdict in verdicts if verdict.include is not None), False)


def _reason_to_skip(path: Path, rules: Rules, unwanted: Collection[str]) -> str | None:
    is_link = os.path.islink(path)
    target = Path(os.path.realpath(path)) if is_link else path
    is_folder = os.path.isdir(path)
    if any(own.name.startswith((".", "~$")) for own in (path, target)):  # Office keeps ~$ beside an open file
        return "hidden"
    if path.name in GENERATED_FOLDERS:
        return "generated folders"
    if any(SECRET_NAME.fullmatch(own.name) for own in (path, target)):
        return SECRETS
    if _is_ignored(path, rules, is_folder):
        return "that .gitignore names"
    if is_folder:
        return "linked or locked folders" if is_link or not os.access(path, os.R_OK | os.X_OK) else None
    if not os.path.isfile(path):
        return "that are no files"
    return "of this command's own" if str(target) in unwanted else None
