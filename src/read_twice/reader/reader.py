"""`Reader`: read documents once, and ask about them many times."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.chat.encoding import TextGuard
from read_twice.configuration.base import RecurrentConfig
from read_twice.data.decoding import require_encodable
from read_twice.data.documents import Document, Source, gather
from read_twice.reader.answers import continuations
from read_twice.reader.frame import Exchange, Framer
from read_twice.reader.hybrid_reading import SUPPORTED, has_hybrid_state
from read_twice.reader.hybrid_store import HybridStore
from read_twice.reader.intake import require_room_for
from read_twice.reader.skim_store import SkimStore
from read_twice.reader.state_store import StateStore
from read_twice.reader.stores import Passage, Prompt, Request, Store
from read_twice.support.checks import require, require_integer, require_repeats

BATCH_TOKENS = 2**22  # of the prompts that are held at one time, unless one alone has more

Sources = Source | Sequence[Source]


class Answer(NamedTuple):
    """What `Reader.ask` returns.

    Attributes:
        text: what the model wrote.
        sources: the passages that it read for this question, in the documents' order. Empty if it cannot select.
        question: what was asked.
    """

    text: str
    sources: list[Passage]
    question: str


class Reader:
    """Reads documents once, and answers any number of questions about them.

    With a model from `read-twice convert --slots`, it keeps the tokens and the skimming heads' keys, which grow by at
    most 1 kB a token. Each question then picks a few passages, and costs about one prompt of `config.slots` tokens.
    That finds facts; it cannot summarise, count, or follow a chain of facts. With any other model of ours, it keeps the
    recurrent state after the documents, which has one size and forgets. With one of transformers' hybrids, it keeps
    the cache, in which the attention layers' share grows.

    Args:
        model: a JRT, GatedSSM, Mamba-2 hybrid, Qwen3-Next or Qwen3.5 language model, or a PEFT model around one.
        tokenizer: the model's tokenizer. Its chat template is used if it has one.
        documents: what to read now, as for `read`.
        system: a system message for the chat template.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        documents: Sources = (),
        *,
        system: str | None = None,
    ) -> None:
        require(
            isinstance(model.config, RecurrentConfig) or has_hybrid_state(model),
            f"A {model.config.model_type} model has no state that can be kept. These do, as `AutoModelForCausalLM` "
            f"loads them: {SUPPORTED}. `read-twice convert` makes a JRT of a Llama, Mistral or Qwen.",
        )
        self.model, self.tokenizer = model, tokenizer
        own_kind = SkimStore if getattr(model.config, "slots", None) else StateStore
        kind = HybridStore if has_hybrid_state(model) else own_kind
        self._store: Store = kind(model, Framer(tokenizer, system))
        if isinstance(documents, str) or documents:
            self.read(documents)

    def __repr__(self) -> str:
        return f"Reader(tokens={self.tokens}, bytes={self.nbytes})"

    @property
    def tokens(self) -> int:
        """How many it has read."""
        return self._store.tokens

    @property
    def nbytes(self) -> int:
        """The size of what it keeps, as `save` would write it."""
        return self._store.nbytes

    def read(
        self, documents: Sources, names: str | Sequence[str] | None = None, *, encoding: str = "utf-8-sig"
    ) -> "Reader":
        """Reads more documents after any that it holds.

        Args:
            documents: a text, the `Path` of a file or a folder, or a list of these. A string is always a text. Files
                are plain text or, with the extra `documents`, PDF, DOCX or HTML. A folder gives those of its files.
            names: one for each document, which its passages are cited under. By default its path, or its number.
            encoding: of plain text and HTML files.

        Returns:
            This reader.
        """
        found = _as_documents(documents, encoding)
        if names is not None:
            labels = _as_texts("names", names)
            require(len(labels) == len(found), f"There are {len(labels)} `names` for {len(found)} documents.")
            found = [document._replace(name=label) for document, label in zip(found, labels, strict=True)]
        if isinstance(self._store, SkimStore):
            self._store.add_all(found)
        else:
            texts = (document.text for document in found)
            require_room_for(self.model, TextGuard(self.tokenizer), texts, "Read fewer or shorter documents.")
            for document in found:
                self._store.add(document.text, document.name)
        return self

    @overload
    def ask(self, questions: str, **options: Any) -> Answer: ...

    @overload
    def ask(self, questions: Sequence[str], **options: Any) -> list[Answer]: ...

    def ask(
        self,
        questions: str | Sequence[str],
        *,
        history: Sequence[Answer] = (),
        cue: str | None = None,
        repeats: int = 1,
        max_new_tokens: int = 128,
        batch_size: int = 8,
        **options: Any,
    ) -> Answer | list[Answer]:
        """Answers greedily. Asking changes nothing in the reader.

        Args:
            questions: one, or several.
            history: earlier answers, oldest first, of the conversation that the questions continue.
            cue: the start of the answer, for a base model to complete.
            repeats: how many times the passages, or the documents, and the question are shown.
            max_new_tokens: the longest answer.
            batch_size: questions that are answered together.
            **options: for `generate`, such as `streamer` or `do_sample`.

        Returns:
            An `Answer`, or a list of them for a list of questions.
        """
        require(self.tokens, "The reader holds no document; call `read` first.")
        require_repeats("repeats", repeats)
        require_integer("batch_size", batch_size)
        require_integer("max_new_tokens", max_new_tokens)
        require(
            options.get("num_return_sequences", 1) == 1 and not options.get("return_dict_in_generate"),
            "`ask` gives one text a question; drop `num_return_sequences` and `return_dict_in_generate`.",
        )
        asked, earlier = _as_texts("questions", questions), [Exchange(old.question, old.text) for old in history]
        requests = [Request(question.strip(), earlier, cue and cue.strip(), repeats) for question in asked]
        require(all(request.wording for request in requests), "A question is empty; give one, or a `cue`.")
        written: list[tuple[str, list[Passage]]] = []
        for prompts in _in_groups(map(self._store.prompt, requests)):
            texts = self._continue(prompts, batch_size, max_new_tokens, options)
            written += [(text, prompt.sources) for text, prompt in zip(texts, prompts, strict=True)]
        answers = [Answer(*found, question) for found, question in zip(written, asked, strict=True)]
        return answers[0] if isinstance(questions, str) else answers

    def _continue(
        self, prompts: list[Prompt], batch_size: int, max_new_tokens: int, options: dict[str, Any]
    ) -> list[str]:
        """Prompts of like length share a batch."""
        texts: dict[int, str] = {}
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
        for start in range(0, len(prompts), batch_size):
            batch = by_length[start : start + batch_size]
            inputs, own = self._store.batch([prompts[index].ids for index in batch])
            found = continuations(self.model, self.tokenizer, inputs, max_new_tokens, **own | options)
            texts.update(zip(batch, found, strict=True))
        return [texts[index] for index in range(len(prompts))]

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes what it keeps to a safetensors file, which only the same model opens.

        Args:
            path: the file. It appears whole or not at all. For a model that selects, the documents can be read from it.
            overwrite: whether to replace a file that is there.
        """
        require(self.tokens, "The reader holds no document; call `read` first.")
        self._store.save(path, overwrite)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        documents: Sources = (),
        *,
        encoding: str = "utf-8-sig",
    ) -> "Reader":
        """Opens a saved reader, and refuses one that is damaged or another model's.

        Args:
            path: a file that `save` or `read-twice ask --save-state` wrote.
            model: the model that wrote it.
            tokenizer: that model's tokenizer.
            documents: those that it was made from, to check. A model that cannot select needs them for `repeats`.
            encoding: of the plain text and HTML files among them.
        """
        reader = cls(model, tokenizer)
        reader._store.load(path, [document.text for document in _as_documents(documents, encoding)])
        return reader


def _in_groups(prompts: Iterable[Prompt]) -> Iterator[list[Prompt]]:
    """With `repeats`, each prompt may hold all the documents again, so only a few are made at a time."""
    group: list[Prompt] = []
    size = 0
    for prompt in prompts:
        group.append(prompt)
        size += len(prompt.ids)
        if size >= BATCH_TOKENS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _as_documents(given: Sources, encoding: str) -> list[Document]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | io.IOBase)
    sources: list[Any] = list(given) if is_several else [given]  # type: ignore[arg-type]
    if not all(isinstance(source, str | os.PathLike | Document) for source in sources):
        raise TypeError("`documents` must be a string of text, the `Path` of a file or folder, or a list of these.")
    documents = gather(sources, encoding)
    for number, document in enumerate(documents, 1):
        require_encodable(document.text, document.name or f"Document {number}")
        require(document.text and not document.text.isspace(), f"Document {number} is empty; give one with text in it.")
    return documents


def _as_texts(name: str, given: str | Sequence[str]) -> list[str]:
    texts = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"`{name}` must be a string or a list of strings.")
    for text in texts:
        require_encodable(text, f"`{name}`")  # type: ignore[arg-type]
    return texts  # type: ignore[return-value]
