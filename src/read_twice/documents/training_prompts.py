"""The prompts that `Reader` would build for questions, to train on."""

from collections.abc import Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.documents.embedder import AUTO_EMBEDDER, EmbedderSource, load_embedder
from read_twice.documents.memory import Request
from read_twice.documents.reader import Reader, rereader
from read_twice.runtime.plan import copies_of_prompt
from read_twice.support.checks import require
from read_twice.text.prompt import LAYOUTS
from read_twice.text.questions import Question, contains


def question_prompts(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    repeats: int,
    is_joined: bool,
    questions: Sequence[Question],
    slots: int | None = None,
    embedder: EmbedderSource | None = AUTO_EMBEDDER,
) -> list[tuple[list[int], list[str]]]:
    """Each question's prompt, and those of its answers that selection has not taken out of it.

    With `is_joined`, all their contexts are one document, so that prompts hold other passages too, as they will in use.
    """
    contexts = list(dict.fromkeys(question.context for question in questions))
    found = {}
    by_document: dict[str, list[int]] = {}
    for number, question in enumerate(questions):
        by_document.setdefault("" if is_joined else question.context, []).append(number)
    if embedder not in (None, AUTO_EMBEDDER):
        embedder = load_embedder(embedder, model.device)  # once for all the readers
    for document, numbers in by_document.items():
        reader = Reader(model, tokenizer, slots=slots, embedder=embedder)
        require(reader.slots or not is_joined, "--joined selects passages, which needs --slots, such as 512.")
        text = document or "\n\n".join(contexts)
        (reader if reader.slots else rereader(reader, LAYOUTS[0], None)).read(f"{text}\n")  # never taken for a name
        for number in numbers:
            _, context, asked, answers = questions[number]
            prompt = reader.prepare(Request(asked, repeats=repeats, copies=copies_of_prompt(model, {})))
            shown = "\n".join(f"{own.context}\n{own.text}" for own in prompt.sources) if reader.slots else context
            quoted = [answer for answer in answers if contains(context, [answer])]
            found[number] = (
                list(prompt.ids),
                [answer for answer in quoted if contains(shown, [answer])] if quoted else answers,
            )
    return [found[number] for number in range(len(questions))]
