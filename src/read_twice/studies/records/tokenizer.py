"""A tokenizer that cuts a name or a value alike wherever it stands, so that a small model can copy its tokens."""

from collections.abc import Iterator
from random import Random

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from read_twice.studies.records.invented import invent_record
from read_twice.studies.records.invented_calls import invent_exchange
from read_twice.studies.records.lessons import field_prompt
from read_twice.studies.records.lexicon import Lexicon
from read_twice.support.checks import require
from read_twice.tools.prompts import BRIEF, INSTRUCTION, OUR_FORMAT, calls_of, describe
from read_twice.training.corpus import END_OF_TEXT

MASK = "<|mask|>"
SAMPLES = 3000  # records, and as many calls, from which the merges are learned
PIECES = (  # no token crosses the end of one
    r"\n*(?:Function |Request: |(?:System|User|Assistant):\n)",
    r" \((?:integer|number|string|boolean)(?:, optional)?\): ",
    r'": "|": |"?,\n *"|"?, | = |="|: |://',
    r"\n[\n ]*(?:- )?",
    r"(?<=[A-Za-z0-9]) [a-z]+",  # a space joins a word only inside a phrase, and never a capital
    r"[A-Z]?[a-z]+",
    r"[A-Z]+(?![a-z])",
    r"[0-9]{1,2}",
    r".",
)


def _samples(lexicon: Lexicon) -> Iterator[str]:
    rng = Random(0)
    for _ in range(SAMPLES):
        record = invent_record(rng, lexicon, 8, clutter=0.2)
        yield field_prompt(record.text, record.fields[0].name, 1)
        (tool,), (request, reply) = invent_exchange(rng, lexicon, 1, 4, 1.0)
        call = OUR_FORMAT.write(calls_of(reply))
        yield f"User:\nFunction {describe(tool, BRIEF)}\n\nRequest: {request['content']}\n\nAssistant:\n{call}"


def train_copying_tokenizer(lexicon: Lexicon, size: int) -> PreTrainedTokenizerFast:
    """Returns a byte-level BPE of at most `size` tokens, in which the tool prompt's instruction is one token."""
    require(size >= 300, f"The tokenizer needs at least 300 tokens, not {size}.")
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex("|".join(PIECES)), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size - 1,
        special_tokens=[END_OF_TEXT, MASK],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_samples(lexicon), trainer)
    backend.add_tokens([INSTRUCTION])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT, mask_token=MASK
    )
