"""Tokenizes users' text inside a tokenizer's own frame, keeping special-token strings in it as text."""

import re
from typing import Any

PLACEHOLDER = "\ue000read-twice-text\ue000"  # private-use characters: no template has them


class FramedEncoder:
    """Encodes text as one user turn of a chat, or between the tokenizer's start tokens and nothing."""

    def __init__(self, tokenizer: Any, chat: bool, system: str | None) -> None:
        self.tokenizer = tokenizer
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        special = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
        self.special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        self.system = system
        self.frame = self._chat_frame() if chat else PLACEHOLDER
        self.start = [] if chat else self._start_tokens()

    def _chat_frame(self) -> str:
        roles = ["user"] if self.system is None else ["system", "user"]
        messages = [{"role": role, "content": PLACEHOLDER} for role in roles]
        frame = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        if frame.count(PLACEHOLDER) != len(roles):
            raise ValueError("The chat template drops or repeats a message; leave out `system`, or pass `chat=False`.")
        return frame

    def _start_tokens(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after would end the document before the answer."""
        bare, wrapped = (self.tokenizer.encode("a", add_special_tokens=wrap) for wrap in (False, True))
        return next((wrapped[:i] for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare), [])

    def _encode(self, text: str, as_text: bool) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=as_text, verbose=False)

    def __call__(self, text: str) -> list[int]:
        texts = [text] if self.system is None else [self.system, text]
        first, *rest = self.frame.split(PLACEHOLDER)
        if not any(self.special.search(text) for text in texts):
            whole = first + "".join(text + after for text, after in zip(texts, rest, strict=True))
            return self.start + self._encode(whole, as_text=False)

        # Tokenizers split at special tokens first, so cutting at the frame's own changes no other token.
        ids, run = list(self.start), ""
        for before, part in zip(["", *texts], [first, *rest], strict=True):
            run, position = run + before, 0
            for match in self.special.finditer(part):
                ids += self._encode(run + part[position : match.start()], as_text=True)
                ids += self._encode(match.group(), as_text=False)
                run, position = "", match.end()
            run += part[position:]
        return ids + self._encode(run, as_text=True)
