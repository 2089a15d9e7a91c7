"""Grammars in llguidance's notation, and the logits processor that holds a model to one."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from read_twice.support.checks import require
from read_twice.text.reasoning import ANALYSIS, ANSWER_HEADING, NEXT_CHANNEL, REASONING
from read_twice.tools.schemas import enforceable

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{1,2}/?"  # before a reply. Any amount would let a model write nothing else.
MOST_ITEMS = 20_000  # ways in which a reply may go on at one place; llguidance allows a tenth of that
REPLY = "the reply"  # as the owner of a schema


class Lexicon:
    """A tokenizer as llguidance sees it. `ends` are the tokens that end a reply."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, ends: tuple[int, ...], size: int) -> None:
        from llguidance.hf import from_tokenizer

        require(hasattr(tokenizer, "backend_tokenizer"), "A grammar needs a fast tokenizer; load the model's own.")
        require(ends, "A grammar needs a token that ends a reply; give the tokenizer an `eos_token`.")
        self.ends = ends
        self.backend = from_tokenizer(tokenizer, n_vocab=size, eos_token=list(ends))
        added = tokenizer.added_tokens_decoder.items()
        self.special = {token.content: number for number, token in added if self.backend.is_special_token(number)}
        self._special = re.compile(
            f"({'|'.join(map(re.escape, sorted(self.special, key=len, reverse=True))) or '(?!)'})"
        )

    def pieces(self, text: str) -> list[str]:
        """Its special tokens, and the stretches between them."""
        return [piece for piece in self._special.split(text) if piece]

    def has_special(self, text: str) -> bool:
        return bool(self._special.search(text))


@functools.lru_cache(maxsize=4)
def _lexicon(tokenizer: PreTrainedTokenizerBase, ends: tuple[int, ...], size: int) -> Lexicon:
    return Lexicon(tokenizer, ends, size)


def lexicon_of(tokenizer: PreTrainedTokenizerBase, ends: Sequence[int]) -> Lexicon:
    """It takes about a second to make, so the last few are kept."""
    return _lexicon(tokenizer, tuple(dict.fromkeys(ends)), len(tokenizer))


class Grammar:
    """Collects rules. Each method returns an expression, to be used in another rule or in `finish`."""

    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self.rules = list[str]()
        self._spells_special_tokens = False

    def rule(self, expression: str, options: str = "") -> str:
        self.rules.append(f"r{len(self.rules)}{options}: {expression}")
        return f"r{len(self.rules) - 1}"

    def define(self, name: str, expression: str) -> None:
        """Gives its body to a rule that was made empty, so that its parts could refer to it."""
        self.rules[int(name.removeprefix("r"))] += expression

    def marks(self, text: str) -> str:
        """Text of a template's, in which special tokens are meant."""
        special = self.lexicon.special
        return " ".join(f"<[{special[p]}]>" if p in special else literal(p) for p in self.lexicon.pieces(text)) or '""'

    def around(self, before: str, terminal: str, after: str) -> str:
        """Ordinary text between two `marks`. It is one lexeme with the text beside it: the lexer never goes back."""
        special = self.lexicon.special
        heads = self.lexicon.pieces(before)
        tails = self.lexicon.pieces(after)
        lead = heads.pop() if heads and heads[-1] not in special else ""
        trail = tails.pop(0) if tails and tails[0] not in special else ""
        self._spells_special_tokens |= self.lexicon.has_special(terminal)
        name = f"T{len(self.rules)}"
        self.rules.append(f"{name}: {literal(lead)} ({terminal}) {literal(trail)}")
        return f"{self.marks(''.join(heads))} {name} {self.marks(''.join(tails))}"

    def until(self, end: str) -> str:
        """Any text up to the first `end`, and that."""
        return self.around("", ANY_TEXT, end) if self.lexicon.has_special(end) else self.until_spelled(end)

    def until_spelled(self, end: str) -> str:
        """Any text up to the first `end` in ordinary tokens, and that."""
        return self.rule(f"{ANY_TEXT} {literal(end)}", "[lazy]")

    def json(self, schema: Any, separators: tuple[str, str] = (", ", ": ")) -> str:
        """On one line, since free white space is a way never to finish."""
        layout = {
            "whitespace_flexible": False,
            "item_separator": separators[0],
            "key_separator": separators[1],
            "json_allow_general_unicode_escapes": True,
        }
        text = json.dumps(schema | {"x-guidance": layout}, ensure_ascii=False)
        self._spells_special_tokens |= self.lexicon.has_special(text)
        return self.rule(f"%json {text}")

    @property
    def has_channels(self) -> bool:
        """Whether each part of a reply stands under a heading, as gpt-oss's do."""
        return all(mark in self.lexicon.special for mark in ("<|channel|>", "<|message|>"))

    def answer(self, words: str) -> str:
        """The words, under any heading that they need."""
        return f"{self.marks(ANSWER_HEADING)} ({words})" if self.has_channels else words

    def balanced_text(self) -> str:
        """Any text whose brackets and quotes are closed, such as a Python call's arguments."""
        name = self.rule("")
        plain = r"""/[^()\[\]{}'"]+/"""
        strings = [r"""/'([^'\\]|\\.)*'/""", r"""/"([^"\\]|\\.)*"/"""]
        nested = [f'"{opening}" {name} "{closing}"' for opening, closing in ("()", "[]", "{}")]
        self.define(name, f"({' | '.join([plain, *strings, *nested])})*")
        return name

    def finish(self, reply: str, open_reasoning: str = "") -> str:
        """The whole grammar. A reply may reason first, and must end a block that its prompt has opened."""
        if open_reasoning:
            thought = self.until(REASONING[open_reasoning])
        elif self.has_channels:
            thought = f"({self.marks(ANALYSIS)} {self.until(REASONING[ANALYSIS] + NEXT_CHANNEL)})?"
        else:
            marks = [mark for mark in REASONING if self.lexicon.pieces(mark)[0] in self.lexicon.special]
            blocks = [self.around(mark, ANY_TEXT, REASONING[mark]) for mark in marks]
            thought = f"({' | '.join(blocks)})?" if blocks else ""
        # llguidance tokenizes the text that it forces, and would make a special token of a value that spells one.
        options = ['%llguidance {"no_forcing": true}'] if self._spells_special_tokens else []
        return "\n".join([*options, f"start: {thought} ({reply})", *self.rules])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_reply(grammar: Grammar, schema: Any) -> str:
    """A reply that is one JSON value."""
    return grammar.answer(f"{SPACE} {grammar.json(enforceable(schema, REPLY))}")


class GrammarLogitsProcessor(LogitsProcessor):
    """`grammars` has one for each prompt, or None to leave it free. It serves one call of `generate`."""

    _may_be_skipped = True

    def __init__(self, lexicon: Lexicon, grammars: Sequence[str | None], prompt_length: int | None = None) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self.lexicon = lexicon
        self.prompt_length = prompt_length
        limits = LLParserLimits(max_items_in_row=MOST_ITEMS, step_max_items=25 * MOST_ITEMS, verbose_errors=False)
        new_matcher = functools.partial(LLMatcher, lexicon.backend, log_level=0, limits=limits)
        self._starts = [text and _checked(new_matcher(text)) for text in grammars]
        self._latest: dict[tuple[int, tuple[int, ...]], Any] = {}  # the last step's matchers, by prompt and tokens
        self._asked: tuple[list[list[int]], Tensor] | None = None  # the last step's tokens and mask

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Rules out every next token that the grammar does.

        Args:
            input_ids: [rows, length], the prompts and what was written since. A prompt's beams or samples are adjacent.
            scores: [rows, vocabulary], of the next token.

        Returns:
            A copy of `scores`, with -inf for the tokens that are ruled out.
        """
        allowed = self._allowed_tokens(input_ids, scores.shape[1]).to(scores.device)
        masked = scores.masked_fill(~allowed, -torch.inf)
        # An option such as `min_new_tokens` or `no_repeat_ngram_size` may have ruled out all that the grammar allows.
        is_stuck = masked.amax(1, keepdim=True) == -torch.inf
        return masked.masked_fill(is_stuck & allowed, 0) if is_stuck.any() else masked

    def _allowed_tokens(self, input_ids: Tensor, size: int) -> Tensor:
        """[rows, size] flags, on the CPU."""
        if self.prompt_length is None:
            self.prompt_length = input_ids.shape[1]
        rows = input_ids[:, self.prompt_length :].tolist()
        if self._asked is not None and self._asked[0] == rows:
            return self._asked[1]
        copies = len(rows) // len(self._starts)
        matchers = {}
        allowed = torch.ones(len(rows), size, dtype=torch.bool, device="cpu")
        for row, written in enumerate(map(tuple, rows)):
            prompt = row // copies
            if not self._starts[prompt] or any(token in self.lexicon.ends for token in written):
                continue
            if (matcher := self._matcher(prompt, written)) is None:
                allowed[row] = False
                allowed[row, list(self.lexicon.ends)] = True
                continue
            matchers[prompt, written] = matcher
            mask = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)[:size]
            _checked(matcher)
            allowed[row, : len(mask)] = mask
            allowed[row, len(mask) :] = False
        self._latest = matchers
        self._asked = (rows, allowed)
        return allowed

    def follows(self, written: Sequence[int]) -> bool:
        """Whether a row of the latest step, which has written these tokens, is still within its grammar."""
        return any(own == tuple(written) for _, own in self._latest)

    def _matcher(self, prompt: int, written: tuple[int, ...]) -> Any:
        """None for a row that has left the grammar, as a beam that was ruled out or an assistant's draft may.

        Such a row may only end.
        """
        before = self._latest.get((prompt, written[:-1])) if written else None
        matcher, unread = (self._starts[prompt], written) if before is None else (before, written[-1:])
        matcher = matcher.deep_copy()  # type: ignore[union-attr]
        consumed = matcher.try_consume_tokens(list(unread))
        _checked(matcher)
        return matcher if consumed == len(unread) else None


def _checked(matcher: Any) -> Any:
    """llguidance raises nothing itself."""
    if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
        cause = (matcher.get_error() or matcher.stop_reason()).splitlines()[0]
        raise ValueError(f"The grammar cannot be followed ({cause:.200}). Simplify the schema.")
    return matcher
