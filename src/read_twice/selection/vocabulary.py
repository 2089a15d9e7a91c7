"""What selection must know of a tokenizer: each token's traits, and the marks of the chat template."""

import itertools
import re
import unicodedata

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from read_twice.chat.encoding import plain_ids
from read_twice.chat.frame import Exchange, Framer
from read_twice.configuration.selection import PromptFormat
from read_twice.selection.text import HASH_BASE, HASH_PRIME, TABLE_COLUMNS, Letters, Token, Vocabulary, hash_of
from read_twice.selection.words import letters_of
from read_twice.support.checks import require

CLOSERS = "[\"')\\]\u201d\u2019]*\\s*$"
STOP = re.compile(f"[.!?\u3002\uff01\uff1f\u061f\u0964]{CLOSERS}")
QUESTION_MARK = re.compile(f"[?\uff1f\u061f]{CLOSERS}")
REPLACEMENT = "\ufffd"  # what a part of a character decodes to


def vocabulary_from(tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    before, control = plain_ids(tokenizer, "a"), _control_ids(tokenizer)  # some decoders drop a text's leading space
    start = len(tokenizer.decode(before, clean_up_tokenization_spaces=False))

    def look_up(token_id: int) -> Token:
        text = tokenizer.decode([*before, token_id], clean_up_tokenization_spaces=False)
        return _describe(token_id, text[start:], token_id in control)

    return Vocabulary(look_up, len(tokenizer))


def token_table(tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """[tokens, the first fields of `Token`], for a converted model to carry."""
    tokens = vocabulary_from(tokenizer).describe(range(len(tokenizer)))
    return torch.tensor([token[:TABLE_COLUMNS] for token in tokens], dtype=torch.int32)


def _control_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    added = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
    return added | set(tokenizer.all_special_ids)


def _describe(token_id: int, text: str, is_control: bool) -> Token:
    bare, is_partial = text.strip(), REPLACEMENT in text
    hashed = f"{REPLACEMENT}{token_id}" if is_partial else bare.lower()  # all parts of characters decode alike
    return Token(
        text_hash=hash_of(hashed),
        hash_shift=pow(HASH_BASE, len(hashed), HASH_PRIME),
        newlines=text.count("\n"),
        is_blank=not bare and not is_control,
        is_control=is_control,
        is_letters=bare.isalnum() or is_partial,
        is_initial=len(bare) == 1 and bare.isupper(),
        is_partial=is_partial,
        is_wide=any(unicodedata.east_asian_width(letter) in "WF" for letter in bare),
        starts_with_space=text[:1].isspace(),
        starts_in_lower_case=bare[:1].islower(),
        ends_sentence=bool(STOP.search(text)),
        ends_question=bool(QUESTION_MARK.search(text)),
        ends_clause=bare in (",", ";", ":", "\uff0c"),
        text=" " if is_control else text,
        parts=(" ",) if is_control else _parts(text, hashed if is_partial else None),
    )


def _parts(text: str, partial: str | None) -> tuple[Letters | str, ...]:
    """`partial` names a token that holds part of a character."""
    if partial is not None:
        return *" " * text[:1].isspace(), letters_of(partial)
    return tuple(letters_of(part) if part.isalnum() else part for part in re.findall(r"[^\W_]+|[\W_]", text.lower()))


def prompt_format(tokenizer: PreTrainedTokenizerBase, finds_turns: bool = True) -> PromptFormat:
    """Only guess.py needs the marks of a turn, which not every template has."""
    before, with_gap = (plain_ids(tokenizer, text) for text in ("a", "a\n\n"))
    framer = Framer(tokenizer)
    has_turns = finds_turns and framer.is_chat
    return PromptFormat(
        opening=framer.start(framer.head.rstrip(" ")),
        turn_start=_turn_start(framer) if has_turns else [],
        turn_end=_turn_end(framer) if has_turns else [],
        separator=_blank_line(tokenizer) or with_gap[len(before) :],
        known_tokens=len(tokenizer),
    )


def _blank_line(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """As it is cut between two words, which may differ from the end of a text."""
    ids = plain_ids(tokenizer, "a\n\nb")
    return [token for token in ids[1:-1] if not tokenizer.decode([token]).strip()]


def _turn_start(framer: Framer) -> list[int]:
    """What stands before both the first user message and a later one, without the white space that text may join."""
    tokenizer, before_a_later_one = framer.tokenizer, framer.around([Exchange("a", "a")], "", is_first=False)[0]
    first, later = (framer.guard.encode(text.rstrip()) for text in (framer.head, before_a_later_one))
    agreeing = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first[::-1], later[::-1], strict=False))
    shared = first[len(first) - len(list(agreeing)) :]
    control = _control_ids(tokenizer)
    ends = {tokenizer.eos_token_id, *_turn_end(framer)} & control
    # The end of the message before belongs to that message.
    start = 1 + max((place for place, token in enumerate(shared[:-1]) if token in ends), default=-1)
    while start < len(shared) and not tokenizer.decode([shared[start]]).strip():
        start += 1
    require(shared[start:], "The chat template marks no start of a user's message. Give another --tokenizer.")
    return shared[start:]


def _turn_end(framer: Framer) -> list[int]:
    """What follows a user message, as far as its first special token."""
    tokenizer = framer.tokenizer
    ids, control = framer.sequel("a")[len(framer.guard.encode("a")) :], _control_ids(tokenizer)
    special = [token for token in ids if token in control]
    while ids and not tokenizer.decode(ids[-1:]).strip():
        ids.pop()
    return special[:1] or ids
