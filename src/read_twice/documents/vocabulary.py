"""What selection must know of a tokenizer: each token's traits."""

import re
import unicodedata

from transformers import PreTrainedTokenizerBase

from read_twice.documents.units import HASH_BASE, HASH_PRIME, Letters, Token, Vocabulary, hash_of
from read_twice.documents.words import letters_of
from read_twice.text.detokenizer import REPLACEMENT
from read_twice.text.encoding import plain_ids

CLOSERS = "[\"')\\]\u201d\u2019]*\\s*$"
STOP = re.compile(f"[.!?\u3002\uff01\uff1f\u061f\u0964]{CLOSERS}")
QUESTION_MARK = re.compile(f"[?\uff1f\u061f]{CLOSERS}")


def vocabulary_from(tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    before, control = plain_ids(tokenizer, "a"), _control_ids(tokenizer)  # some decoders drop a text's leading space
    start = len(tokenizer.decode(before, clean_up_tokenization_spaces=False))

    def look_up(ids: tuple[int, ...]) -> Token:
        text = tokenizer.decode([*before, *ids], clean_up_tokenization_spaces=False)
        return _describe(text[start:], ids[-1] in control)

    return Vocabulary(look_up, len(tokenizer))


def _control_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    added = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
    return added | set(tokenizer.all_special_ids)


def _describe(text: str, is_control: bool) -> Token:
    bare = text.strip()
    return Token(
        text_hash=hash_of(bare.lower()),
        hash_shift=pow(HASH_BASE, len(bare.lower()), HASH_PRIME),
        newlines=text.count("\n"),
        is_blank=not bare and not is_control,
        is_letters=bare.isalnum(),
        is_partial=text.endswith(REPLACEMENT),
        is_wide=any(unicodedata.east_asian_width(letter) in "WF" for letter in bare),
        starts_with_space=text[:1].isspace(),
        starts_in_lower_case=bare[:1].islower(),
        ends_sentence=bool(STOP.search(text)),
        ends_question=bool(QUESTION_MARK.search(text)),
        ends_clause=bare in (",", ";", ":", "\uff0c"),
        text=" " if is_control else text,
        parts=(" ",) if is_control else _parts(text),
    )


def _parts(text: str) -> tuple[Letters | str, ...]:
    return tuple(letters_of(part) if part.isalnum() else part for part in re.findall(r"[^\W_]+|[\W_]", text.lower()))


def blank_line(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The ids of a blank line as it is cut between two words, or failing that at the end of a text."""
    between_words = plain_ids(tokenizer, "a\n\nb")[1:-1]
    at_the_end = plain_ids(tokenizer, "a\n\n")[len(plain_ids(tokenizer, "a")) :]
    return [token for token in between_words if not tokenizer.decode([token]).strip()] or at_the_end
