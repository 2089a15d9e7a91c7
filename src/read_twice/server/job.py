"""What passes between an endpoint and the model, which transformers may run in another process."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

JOB = "read_twice_job"  # its name among the options that transformers hands to `generate`


@dataclass
class Job:
    """How to answer one request. It travels as JSON.

    Attributes:
        options: for `generate`.
        seed: for sampling.
        stop: the answer ends with the first of these texts.
        biases: a token, and what to add to its logit.
        frequency_penalty: taken from a token's logit for each time that the answer has it.
        presence_penalty: taken once from it if the answer has it.
        openings: if there are any, the answer starts with one of these lists of ids.
        document: the saved document that is asked about.
        turns: for a saved document, the questions and answers so far, and then the new question.
        status: the folder of the request's `RequestStatus`.
    """

    options: dict[str, Any]
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    biases: list[tuple[int, float]] = field(default_factory=list)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    openings: list[list[int]] = field(default_factory=list)
    document: str | None = None
    turns: list[str] = field(default_factory=list)
    status: str = ""


class RequestStatus:
    """A temporary folder that exists while a client waits. The model leaves its counts of tokens there.

    transformers' own channel carries only tokens back, and tells `generate` nothing while it reads a prompt.
    """

    def __init__(self, folder: str) -> None:
        self.counts_file = Path(folder) / "counts.json"

    def require_waiting(self) -> None:
        if not self.counts_file.parent.exists():
            raise ValueError("The client has left.")

    def report(self, prompt_tokens: int, cached_tokens: int) -> None:
        try:
            self.counts_file.write_text(json.dumps([prompt_tokens, cached_tokens]))
        except FileNotFoundError:
            raise ValueError("The client has left.") from None

    def counts(self) -> tuple[int, int]:
        """As they were last reported, which is before the answer ends."""
        prompt_tokens, cached_tokens = json.loads(self.counts_file.read_text())
        return prompt_tokens, cached_tokens
