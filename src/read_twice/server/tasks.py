"""The work of /v1/embeddings."""

import base64

import torch

from read_twice.server.requests import Json
from read_twice.server.service import Pause, Service
from read_twice.support.checks import require

EMBEDDED_TOGETHER = 32


def embed(texts: list[str], as_base64: bool, service: Service, pause: Pause) -> Json:
    """The library would cut a long text in silence."""
    assert service.embedder is not None
    embedder = service.embedder.model
    tokens = 0
    vectors = []
    for number, text in enumerate(texts):
        found = embedder.tokenizer.encode(text)
        require(
            len(found) <= (embedder.max_seq_length or len(found)),
            f"Text {number} of `input` has {len(found):,} tokens, and the embedder reads {embedder.max_seq_length}. "
            "Split it.",
        )
        tokens += len(found)
    for start in range(0, len(texts), EMBEDDED_TOGETHER):
        pause()
        batch = embedder.encode(
            texts[start : start + EMBEDDED_TOGETHER], convert_to_tensor=True, show_progress_bar=False
        )
        vectors += list(batch.to("cpu", torch.float32).numpy())
    written = [base64.b64encode(vector.tobytes()).decode() if as_base64 else vector.tolist() for vector in vectors]
    return {
        "object": "list",
        "model": service.settings.embedder_name,
        "data": [{"object": "embedding", "index": n, "embedding": vector} for n, vector in enumerate(written)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
