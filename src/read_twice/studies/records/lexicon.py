"""The words, names and values from which records and tools are invented."""

import itertools
import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from random import Random

from read_twice.support.checks import require

MIN_WORDS = 200  # distinct ones. With fewer, a model could learn the names in place of copying them.
MAX_CHARACTERS = 20_000_000  # of the text. The rest is not read.
COMMON_WORDS = 150  # the commonest short ones, each of which is one token
NAME_STYLES = ("Title-Case", "Sentence-case", "kebab-case", "snake_case", "camelCase", "PascalCase", "UPPER_CASE")
JOINTS = (*" " * 6, *"-" * 3, *"." * 3, *"/" * 2, *"_:+@~=", "", "", ", ", ", ", "; ", "://", ">=", " | ")
BRACKETS = (("(", ")"), ("<", ">"), ("[", "]"))


def spelled(words: Sequence[str], style: str) -> str:
    """Joins lower-case words into a name, in one of `NAME_STYLES`."""
    titled = [word.title() for word in words]
    return {
        "Title-Case": "-".join(titled),
        "Sentence-case": "-".join([titled[0], *words[1:]]),
        "kebab-case": "-".join(words),
        "snake_case": "_".join(words),
        "camelCase": "".join([words[0], *titled[1:]]),
        "PascalCase": "".join(titled),
        "UPPER_CASE": "_".join(words).upper(),
    }[style]


class Lexicon:
    """Draws words and scraps of prose from English text. A word's weight is the square root of its count."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.prose: list[str] = []
        size = 0
        for text in texts:
            self.prose += text[: MAX_CHARACTERS - size].encode("ascii", "ignore").decode().replace('"', "").split()
            size += len(text)
            if size >= MAX_CHARACTERS:
                break
        counts = Counter(word for word in map(str.lower, self.prose) if re.fullmatch("[a-z]{2,12}", word))
        require(
            len(counts) >= MIN_WORDS,
            f"The text has {len(counts)} different words in Latin letters, and {MIN_WORDS} are needed. Give more text.",
        )
        self.words = list(counts)
        self.common_words = [word for word, _ in counts.most_common() if len(word) <= 4][:COMMON_WORDS]
        self._weights = list(itertools.accumulate(count**0.5 for count in counts.values()))

    def draw(self, rng: Random, count: int) -> list[str]:
        """Returns `count` lower-case words."""
        return rng.choices(self.words, cum_weights=self._weights, k=count)

    def scrap(self, rng: Random, words: int) -> str:
        """Returns consecutive words of the text, with their punctuation."""
        start = rng.randrange(len(self.prose) - words)
        return " ".join(self.prose[start : start + words])

    def atom(self, rng: Random) -> str:
        """Returns a word, a number or some random letters."""
        kind = rng.random()
        if kind < 0.55:
            word = self.draw(rng, 1)[0]
            return rng.choices([word, word.title(), word.upper()], [12, 6, 1])[0]
        if kind < 0.8:
            return number(rng)
        letters = rng.choices([string.ascii_lowercase, string.ascii_uppercase, string.hexdigits], [4, 1, 1])[0]
        return "".join(rng.choices(letters, k=rng.randint(1, 6)))

    def value(self, rng: Random, most_atoms: int) -> str:
        """Returns atoms that are joined by marks. Some repeat, which is hard on a model that copies."""
        count = rng.randint(1, rng.randint(1, most_atoms))
        kind = rng.random()
        if kind < 0.15:  # as in a version, a date or an address
            return rng.choice("....-:/").join(number(rng, 2) for _ in range(rng.randint(2, 4)))
        if kind < 0.25:
            return self.scrap(rng, count)
        atoms = [self.atom(rng) for _ in range(count)]
        if count > 1 and rng.random() < 0.15:
            atoms[-1] = rng.choice(atoms[:-1])
        usual_joint = rng.choice(JOINTS)
        text = rng.choices(["", "/", ".", "./", ">=", "-"], [50, 2, 1, 1, 1, 1])[0] + atoms[0]
        for atom in atoms[1:]:
            if rng.random() < 0.06:
                opening, closing = rng.choice(BRACKETS)
                text += f" {opening}{atom}{closing}"
            else:
                text += (usual_joint if rng.random() < 0.4 else rng.choice(JOINTS)) + atom
        return text


def number(rng: Random, most_digits: int = 5) -> str:
    """Returns a whole number. Short ones and zeros are the commonest."""
    length = rng.randint(1, rng.randint(1, most_digits))
    return "".join(rng.choices("00112" + string.digits, k=length))
