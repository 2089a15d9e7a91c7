"""Training examples from plain text: stretches of it, and conversations that ask what it said."""

import bisect
import itertools
import random
import re
import string
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedTokenizerBase

from read_twice.runtime.labels import IGNORE
from read_twice.support.checks import require
from read_twice.text.encoding import TextGuard
from read_twice.text.prompt import prompt_text

MIN_CHARACTERS, MAX_CHARACTERS = 20_000, 2**30  # of text, held in memory
PIECES = 8  # of an episode
CHARACTERS_A_TOKEN = 4.5
SENTENCE_END = re.compile(r"(?<=[.!?。])\s+|\n+")
OPENINGS = ("What", "Who", "When", "Where", "Which", "How many", "What is", "What did")
PROMPTS = (("context_first", 2), ("question_first", 2), ("question_first", 1))  # each asks before the text ends


class Example(NamedTuple):
    """`labels` mark a recall example's answers, and are None for plain text."""

    input_ids: Tensor
    prefix: int
    labels: Tensor | None

    def piece(self, start: int, end: int | None = None) -> dict[str, Any]:
        """Tokens to train on, what came before them, and for a recall example the next token where it is an answer's.

        The prefix ends before the piece, so the encoder has seen nothing that the piece predicts.
        """
        piece = {"before": self.input_ids[:start], "ids": self.input_ids[start:end], "prefix": self.prefix}
        if self.labels is not None:
            piece["targets"] = F.pad(self.labels[1:], (0, 1), value=IGNORE)[start:end]
        return piece


def hold_out(documents: Iterable[str]) -> tuple[list[str], list[str]]:
    """The text for training, and its last twentieth, for the report."""
    kept = []
    total = 0
    for document in documents:
        kept.append(document)
        total += len(document)
        require(total <= MAX_CHARACTERS, f"The text has over {MAX_CHARACTERS:,} characters; give a part of it.")
    require(total >= MIN_CHARACTERS, f"The text has {total:,} characters; distillation needs {MIN_CHARACTERS:,}.")
    held_out = []
    wanted = total // 20
    while wanted > 0:
        last = kept.pop()
        held_out.append(last[-wanted:])
        kept += [last[:-wanted]] * (len(last) > wanted)
        wanted -= len(last)
    return kept, held_out[::-1]


class Examples:
    """Draws examples of about `length` tokens. The same seed gives the same example in every process."""

    def __init__(self, documents: list[str], tokenizer: PreTrainedTokenizerBase, length: int) -> None:
        self.tokenizer = tokenizer
        self.guard = TextGuard(tokenizer)
        self.length = length
        self.documents = documents
        self.ends = list(itertools.accumulate(map(len, documents)))

    def _stretch(self, rng: random.Random, tokens: float) -> str:
        """Text from a random place on, running into the next documents if need be."""
        place = rng.randrange(self.ends[-1])
        wanted = int(tokens * CHARACTERS_A_TOKEN)
        parts = []
        index = bisect.bisect_right(self.ends, place)
        start = len(self.documents[index]) - (self.ends[index] - place)
        while wanted > 0:
            parts.append(self.documents[index][start : start + wanted])
            wanted = wanted - len(parts[-1])
            start = 0
            index = (index + 1) % len(self.documents)
        text = "\n\n".join(parts)
        breaks = [match.end() for match in SENTENCE_END.finditer(text)] or [0]
        is_mostly_whole = breaks[-1] - breaks[0] > len(text) / 2
        return text[breaks[0] : breaks[-1]].strip() if is_mostly_whole else text

    def _passages(self, rng: random.Random, tokens: float, count: int) -> tuple[str, list[list[str]]]:
        """Unrelated stretches joined, and the words of each sentence that is long enough to ask about."""
        for _ in range(100):
            context = "\n\n".join(self._stretch(rng, tokens / count) for _ in range(count))
            if sentences := [words for part in SENTENCE_END.split(context) if len(words := part.split()) >= 7]:
                return context, sentences
        raise ValueError("The data needs sentences of at least seven words, separated by spaces, to ask about.")

    def questions(self, count: int) -> Iterator[tuple[str, str, str]]:
        """A short passage, a question about it, and the words asked for."""
        rng = random.Random("questions")
        for _ in range(count):
            context, sentences = self._passages(rng, 120, 1)
            question, _, asked = _question(rng, rng.choice(sentences))
            yield context, question, asked

    def _tokens(self, rng: random.Random, length: int) -> Tensor:
        ids = list(self.guard.start_tokens)
        while len(ids) < length:
            ids += self.guard.encode(self.guard.hide(self._stretch(rng, 1.2 * (length - len(ids)) + 50) + "\n\n"))
        return torch.tensor(ids[:length])

    def _asked(self, rng: random.Random) -> tuple[tuple[str, str], Callable[[int], list[tuple[str, str]]]]:
        """A JRT prompt with its answer, and a source of more turns about the same passages."""
        layout, repeats = rng.choice(PROMPTS)
        context, sentences = self._passages(rng, self.length * rng.uniform(0.6, 1.1) / repeats**0.7, 2)
        question, answer, _ = _question(rng, rng.choice(sentences[: len(sentences) // 2 + 1]))  # far from the end

        def turns(count: int) -> list[tuple[str, str]]:
            return [_question(rng, words)[:2] for words in rng.sample(sentences, min(count, len(sentences)))]

        return (prompt_text(context, question, None, repeats, layout), answer), turns

    def text(self, seed: str) -> Example:
        rng = random.Random(seed)
        return Example(self._tokens(rng, int(self.length * rng.uniform(0.6, 1.6))), 0, None)

    def recall(self, seed: str) -> Example:
        first, turns = self._asked(random.Random(seed))
        return self._conversation([first, *turns(self.length // 70)])

    def episode(self, seed: str, is_recall: bool) -> list[dict[str, Any]]:
        """PIECES pieces of about a quarter of `length` that share what they read first.

        Those of a text follow one another, and half of the texts have no prefix, so that the model also reads causally.
        Those of a conversation are its first turns, and then different ways to go on from there.
        """
        rng = random.Random(seed)
        if not is_recall:
            size = self.length // 4
            start = rng.randint(size, 2 * size)
            example = Example(self._tokens(rng, start + PIECES * size), rng.choice([0, start]), None)
            return [example.piece(start + index * size, start + (index + 1) * size) for index in range(PIECES)]
        first, turns = self._asked(rng)
        count = max(1, self.length // 200)
        opening = [first, *turns(count - 1)]
        example = self._conversation(opening)
        sequels = (self._conversation(opening + turns(count)) for _ in range(PIECES - 1))
        return [example.piece(example.prefix), *(sequel.piece(len(example.input_ids)) for sequel in sequels)]

    def _conversation(self, turns: list[tuple[str, str]]) -> Example:
        """The prefix is the first prompt but for its last token, which predicts the answer."""
        ids = []
        labels = []
        messages = []
        done = ""
        for question, answer in (map(self.guard.hide, turn) for turn in turns):
            messages.append({"role": "user", "content": question})
            if self.tokenizer.chat_template:
                text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
                start: list[int] = []
            else:
                text, start = (f"{done}\n\n{question}\n", []) if done else (f"{question}\n", self.guard.start_tokens)
            asked = start + self.guard.encode(text[len(done) :])
            said = self.guard.encode(answer)
            ids += asked + said
            labels += [IGNORE] * len(asked) + said
            messages.append({"role": "assistant", "content": answer})
            done = text + answer
        prefix = sum(1 for _ in itertools.takewhile(IGNORE.__eq__, labels)) - 1
        return Example(torch.tensor(ids), prefix, torch.tensor(labels))


def _question(rng: random.Random, words: list[str]) -> tuple[str, str, str]:
    """Asks for a name, a number or a long word by its neighbours. Also gives the text from those on, and the word."""

    def rarity(index: int) -> float:
        word = words[index]
        return 6 * (word[0].isupper() or word[0].isdigit()) + min(len(word), 9) + 4 * rng.random()

    target = max(range(3, len(words)), key=rarity)
    end = start = target
    while start > 3 and words[start - 1][0].isupper() and words[target][0].isupper():
        start -= 1
    first = 0 if start <= 9 else start - rng.randint(4, 9)
    left = [word for word in words[first : start - rng.randint(0, 1)] if rng.random() < 0.85]
    right = words[end + 2 : end + 2 + rng.choice([0, 0, 2, 4])]
    hints = left + right if rng.random() < 0.6 else right + left
    question = f"{rng.choice(OPENINGS)} {' '.join(hints).rstrip('.,;:')}?"
    return question, " ".join(words[first : end + 14]), words[target].strip(string.punctuation) or words[target]
