"""The routes' work that writes no text: embeddings, and transformers' typed decisions."""

import base64

import torch

from read_twice.server.job import Refusal
from read_twice.server.requests import Json
from read_twice.server.service import Pause, Service
from read_twice.support.checks import require

EMBEDDED_TOGETHER = 32


def embed(texts: list[str], as_base64: bool, service: Service, pause: Pause) -> Json:
    """The library would cut a long text in silence."""
    embedder, tokens, vectors = service.embedder, 0, []
    assert embedder is not None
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
        "model": service.settings.embedder,
        "data": [{"object": "embedding", "index": n, "embedding": vector} for n, vector in enumerate(written)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def decide(body: Json, service: Service, pause: Pause) -> Json:
    """/v1/systemone, by transformers' pipeline. That writes its own prompts, so it cannot keep special tokens text."""
    try:
        from transformers.decision import DecisionConfig
        from transformers.pipelines import DecisionPipeline
    except ImportError:
        raise Refusal(404, "This route needs a newer transformers.") from None
    require(service.selector is None, "This endpoint cannot select. Use /v1/chat/completions.")
    require(service.prompter.guard.hide(body) == body, "The request holds a special token's text. Remove it.")
    asked: Json = {"assets": {}} | {name: value for name, value in body.items() if name != "model"}
    has_fields = asked.keys() == {"state", "questions", "assets"} and isinstance(asked["questions"], dict)
    require(has_fields and 1 <= len(asked["questions"]) <= 64, "Give a `state`, and from 1 to 64 `questions`.")
    require(all(isinstance(each, dict) for each in asked["questions"].values()), "Each question must be an object.")
    file = service.settings.decision_config
    config = None if file is None else DecisionConfig.from_file(file)
    pipeline = DecisionPipeline(model=service.model, tokenizer=service.tokenizer, decision_config=config)
    inputs = pipeline.preprocess(asked)
    usage = {"input_tokens": sum(own["input_ids"].shape[-1] for own, _ in inputs["prompts"]), "output_tokens": 0}
    return {"model": service.settings.model, "answers": pipeline.postprocess(pipeline.forward(inputs)), "usage": usage}
