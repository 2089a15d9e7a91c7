"""`Reader`: read documents once, and ask about them many times."""

import io
import json
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.base import RecurrentConfig, slots_of
from read_twice.documents.answers import continuation_ids, reach_of, require_room
from read_twice.documents.embedder import AUTO_EMBEDDER, EmbedderSource
from read_twice.documents.file import (
    INDEX_FORMAT,
    Header,
    checksum_of,
    document_digests,
    home_of,
    read_saved,
    tokenizer_digest,
    write_saved,
    writers_lock,
)
from read_twice.documents.fresh import FreshMemory
from read_twice.documents.index import IndexMemory, open_index, selector_for
from read_twice.documents.memory import Change, Memory, Passage, Plan, Prompt, Request
from read_twice.documents.shelf import Shelf, ShelfEntry
from read_twice.documents.states import HybridMemory, RecurrentMemory, state_memory
from read_twice.documents.watcher import Watcher
from read_twice.runtime.fingerprint import fingerprint
from read_twice.runtime.limits import Limits, warn_if_outrun
from read_twice.runtime.plan import copies_of_prompt
from read_twice.runtime.signature import ANOTHER_MODEL
from read_twice.support.checks import require, require_integer, require_repeats
from read_twice.support.dependencies import warn_if_untested
from read_twice.text.decoding import require_encodable
from read_twice.text.files import Document, Source, gather, has_text, some_of
from read_twice.text.frame import Exchange, Framer
from read_twice.text.reasoning import without_thinking
from read_twice.text.templates import Renderer

BATCH_TOKENS = 2**22  # of the prompts that are held at one time, unless one alone has more
EMPTY = "The reader holds no document; call `read` first."

Sources = Source | Sequence[Source]


@dataclass(frozen=True)
class Answer:
    """What `Reader.ask` returns.

    Attributes:
        text: what the model wrote, without any reasoning. Empty if the question was declined.
        sources: the passages that it read, or else the nearest ones, in the documents' order. Empty without slots.
        question: what was asked.
        reasoning: what a model that thinks wrote before its answer, or None.
        found: whether the sources can answer the question. Without slots there are none, and it is None, or false
            where the documents lie beyond a distilled model's windows.
        reason: why `found` is false, in a sentence for the user.
    """

    text: str
    sources: list[Passage]
    question: str
    found: bool | None = None
    reasoning: str | None = None
    reason: str | None = None


class Reader:
    """Reads documents once, and answers any number of questions about them. Threads may share one.

    With slots, it keeps an index of the documents. Each question picks a few passages, and costs about one prompt of
    that many tokens. A summary or a count reads the whole text instead. Files are followed as they change.

    Without slots, it keeps a recurrent model's state after the documents, which has one size and forgets, or a
    hybrid's, which grows. Any other model reads all the documents for each question.

    Args:
        model: any causal language model, or a PEFT model around one.
        tokenizer: the model's tokenizer. Its chat template is used if it has one.
        documents: what to read now, as for `read`.
        system: a system message for the chat template.
        slots: the most tokens that the model reads for one question. By default a converted model's own, or none.
        embedder: the sentence-transformers model that picks passages beside BM25: its hub id, its folder, or itself.
            "auto" is all-MiniLM-L6-v2, loaded once the documents outgrow the slots. None leaves it out.
        chat_template_kwargs: variables of the chat template. Thinking is off unless they turn it on.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        documents: Sources = (),
        *,
        system: str | None = None,
        slots: int | None = None,
        embedder: EmbedderSource | None = AUTO_EMBEDDER,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        require(
            model.can_generate() and not model.config.is_encoder_decoder, "`model` must be a causal language model."
        )
        warn_if_untested()
        self.model = model
        self.tokenizer = tokenizer
        self._lock = threading.RLock()
        self._header = Header(system=system, variables=_variables(tokenizer, chat_template_kwargs), documents=[])
        system, variables = without_thinking(Renderer(tokenizer), system, self._header.variables or {})
        self.framer = Framer(tokenizer, system, variables)
        self._shelf = Shelf()
        self._watcher = Watcher()
        self._stale: dict[str, str] = {}
        self._checksums: dict[str, str | None] = {}  # of the files that it was loaded from or saved to, as they were
        self._memory: Memory
        if (selector := selector_for(model, tokenizer, slots, embedder)) is not None:
            self._memory = IndexMemory(self.framer, selector, reach_of(model))
        else:
            self._memory = state_memory(model, self.framer) or FreshMemory(model, self.framer)
        if isinstance(documents, str) or documents:
            self.read(documents)

    def __repr__(self) -> str:
        return f"Reader(tokens={self.tokens}, bytes={self.nbytes})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def slots(self) -> int | None:
        """The most tokens that the model reads for one question, or None if it does not select."""
        return self._memory.slots

    @property
    def tokens(self) -> int:
        """How many it has read."""
        with self._lock:
            return self._memory.tokens

    @property
    def nbytes(self) -> int:
        """The size of what it keeps, as `save` would write it."""
        with self._lock:
            return self._memory.nbytes

    def read(
        self, documents: Sources, names: str | Sequence[str] | None = None, *, encoding: str = "utf-8-sig"
    ) -> "Reader":
        """Reads more documents after any that it holds. A file that it holds already is replaced.

        If one fails, none is added. With slots, Ctrl-C keeps those that were finished.

        Args:
            documents: a text, the `Path` of a file or a folder, or a list of these. A string is always a text.
                docs/documents.md lists the kinds of file, and those that a folder leaves out.
            names: one for each document, which its passages are cited under. By default its path, or its number.
            encoding: of plain text and HTML files that are not UTF-8 and do not say what they are.

        Returns:
            This reader.
        """
        found = _as_documents(documents, encoding)
        if names is not None:
            labels = _as_texts("names", names)
            require(len(labels) == len(found), f"There are {len(labels)} `names` for {len(found)} documents.")
            found = [document._replace(name=label) for document, label in zip(found, labels, strict=True)]
        if found:
            with self._lock:
                self._change(self._shelf.adding(found))
        return self

    @property
    def documents(self) -> list[str]:
        """The names of those that it holds, in order."""
        return self._shelf.names

    def remove(self, name: str | os.PathLike[str]) -> "Reader":
        """Forgets a document. Without slots, the others are read again.

        Args:
            name: one of `documents`, or any path to its file or folder. All documents of that name go.

        Returns:
            This reader.
        """
        with self._lock:
            self._change(self._shelf.removing(name))
        return self

    def refresh(self) -> list[str]:
        """Reads the files that have changed, and the new ones in its folders. `load` and `ask` do so themselves.

        With slots, only the parts that have changed are indexed again. A file that is missing or unreadable keeps its
        text until it is removed.

        Returns:
            The names of those that were read.
        """
        with self._lock:
            plan, self._stale = self._watcher.survey(self._shelf)
            changed = [new.name or "" for _, new in plan if new]
            if changed:
                self._change(plan)
        return changed

    @property
    def stale(self) -> dict[str, str]:
        """By its name, each document whose file was "missing" or "unreadable" at the latest look."""
        return {name: self._stale[name] for name in self.documents if name in self._stale}

    def _with_all_texts(self, plan: Plan) -> Plan:
        """A state that was opened from a file can only forget by reading its other files again."""
        only_adds = list(plan[: len(self.documents)]) == [Change(index) for index in range(len(self.documents))]
        if only_adds or not isinstance(self._memory, RecurrentMemory | HybridMemory) or self._memory.texts is not None:
            return plan
        again = (own.new or self._watcher.read_again(own.kept_from(self._shelf.entries)) for own in plan)
        return [change._replace(new=document) for change, document in zip(plan, again, strict=True)]

    def _change(self, plan: Plan) -> None:
        written_by = self._checked_fingerprint()
        known = self._header.documents

        def commit(done: Plan) -> None:
            digests = None
            if known is not None:
                digests = [
                    change.kept_from(known) if change.new is None else document_digests([change.new])[0]
                    for change in done
                ]
            self._shelf = self._shelf.after(done)
            self._header = self._header._replace(fingerprint=written_by, documents=digests if done else [])

        self._memory.change(self._with_all_texts(plan), commit)

    def _checked_fingerprint(self) -> str | None:
        """The model's, if what is kept depends on it."""
        current = fingerprint(self.model.get_decoder()) if self._memory.holds_model_output else None
        require(self._header.fingerprint in (None, current), ANOTHER_MODEL)
        return current

    def prepare(self, request: Request) -> Prompt:
        """What the model must read to answer. `ask`, the server and the studies all come here. It may change.

        Args:
            request: the question, and how to put it.
        """
        with self._lock:
            require(self._header.documents != [], EMPTY)
            self._checked_fingerprint()
            has_a_place_for_system = isinstance(self._memory, IndexMemory) and self.framer.is_chat
            prompt = self._memory.prompt(request if has_a_place_for_system else request.with_system_in_question())
            stale = self._stale
        if prompt.state is None and isinstance(self.model.config, RecurrentConfig):
            warn_if_outrun(self.model.config, len(prompt.ids) // request.repeats)
        if self.slots is None and isinstance(self.model.config, RecurrentConfig):
            reason = Limits(self.model.config).warning_after(prompt.reused + len(prompt.ids))
            prompt = prompt._replace(found=False, reason=reason) if reason else prompt
        _warn_of_stale({own.document for own in prompt.sources} if self.slots else stale, stale)
        return prompt._replace(sources=[replace(own, stale=stale.get(own.document)) for own in prompt.sources])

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
        decline: bool = True,
        whole: bool | None = None,
        **options: Any,
    ) -> Answer | list[Answer]:
        """Answers greedily, from the files as they are now.

        Args:
            questions: one, or several.
            history: earlier answers, oldest first, of the conversation that the questions continue.
            cue: the start of the answer, for a base model to complete.
            repeats: how many times the passages, or the documents, and the question are shown.
            max_new_tokens: the longest answer.
            batch_size: questions that are answered together.
            decline: whether to give an empty text where `found` is false.
            whole: whether the question needs all the text, as a summary does. By default its words say so. If the
                model cannot read that much, the question is declined in any case.
            **options: for `generate`, such as `streamer` or `do_sample`.

        Returns:
            An `Answer`, or a list of them for a list of questions.
        """
        require(self._header.documents != [], EMPTY)
        require_repeats("repeats", repeats)
        require_integer("batch_size", batch_size)
        require_integer("max_new_tokens", max_new_tokens)
        require(
            options.get("num_return_sequences", 1) == 1 and not options.get("return_dict_in_generate"),
            "`ask` gives one text a question; drop `num_return_sequences` and `return_dict_in_generate`.",
        )
        asked = _as_texts("questions", questions)
        earlier = [Exchange(old.question, old.text) for old in history]
        how = Request("", earlier, cue and cue.strip(), repeats, copies_of_prompt(self.model, options))
        how = how._replace(whole=whole, answer_tokens=max_new_tokens)
        requests = [how._replace(question=question.strip()) for question in asked]
        require(all(has_text(request.wording) for request in requests), "A question is empty; give one, or a `cue`.")
        self.refresh()
        answers: list[Answer] = []
        streamer: Any = options.get("streamer")
        for prompts in _in_groups(map(self.prepare, requests)):
            wanted = [prompt for prompt in prompts if not prompt.is_declined(decline)]
            if prompts[0].found is False and hasattr(streamer, "not_found"):  # as `read-twice ask` has one
                streamer.not_found(prompts[0].reason, prompts[0].is_declined(decline))
            written = iter(self._continue(wanted, batch_size, max_new_tokens, options) if wanted else ())
            for prompt in prompts:
                question = asked[len(answers)]
                if prompt.is_declined(decline):
                    answers.append(Answer("", prompt.sources, question, found=False, reason=prompt.reason))
                else:
                    answers.append(self._answer(question, prompt, next(written)))
            if not wanted and streamer is not None:
                streamer.end()
        return answers[0] if isinstance(questions, str) else answers

    def _continue(
        self, prompts: list[Prompt], batch_size: int, max_new_tokens: int, options: dict[str, Any]
    ) -> list[list[int]]:
        """The ids that the model writes after each prompt. Those of like length share a batch."""
        written: dict[int, list[int]] = {}
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
        if prompts[0].state is None:
            cure = "Lower `repeats`, `max_new_tokens` or `slots`, or the flags of those names, or give less text."
            require_room(self.model, len(prompts[by_length[-1]].ids) + max_new_tokens, cure)
        for start in range(0, len(prompts), batch_size):
            batch = by_length[start : start + batch_size]
            rows = [prompts[index].ids for index in batch]
            states = [state for index in batch if (state := prompts[index].state) is not None]
            found = continuation_ids(self.model, self.tokenizer, rows, max_new_tokens, states, **options)
            written.update(zip(batch, found, strict=True))
        return [written[index] for index in range(len(prompts))]

    def _answer(self, question: str, prompt: Prompt, ids: list[int]) -> Answer:
        reasoning, text = self.framer.read_reply(ids)
        if reasoning is not None and not text:
            warnings.warn("The model reasoned, and gave no answer. Raise `max_new_tokens`.", stacklevel=3)
        return Answer(text, prompt.sources, question, prompt.found, reasoning, prompt.reason)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes what it keeps to a safetensors file, with its slots, scorers, system message and template variables.

        Args:
            path: the file. It appears whole or not at all. With slots, the documents can be read from it.
            overwrite: whether to replace a file that is there. One that this reader came from, and that another
                writer has changed since, is refused all the same.
        """
        place = os.path.realpath(path)
        with writers_lock(path), self._lock:
            require(self._header.documents != [], EMPTY)
            current = checksum_of(path)
            require(
                current is None or self._checksums.get(place, current) == current,
                f"{path} has been changed since this reader opened it, and saving would lose that change. Load it "
                "again and repeat your own, or save to another path.",
            )
            tensors, metadata = self._memory.contents()
            header = self._header._replace(
                model_type=self.model.config.model_type, tokenizer=tokenizer_digest(self.tokenizer), shelf=self._shelf
            )
            write_saved(path, tensors, metadata | header._replace(home=home_of(path)).as_metadata(), overwrite)
            self._checksums[place] = checksum_of(path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        documents: Sources = (),
        *,
        encoding: str = "utf-8-sig",
        system: str | None = None,
        slots: int | None = None,
        embedder: EmbedderSource | None = AUTO_EMBEDDER,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        leaving_out: Sequence[str | os.PathLike[str]] = (),
        refresh: bool = True,
    ) -> "Reader":
        """Opens a saved reader, and follows its files. One that is damaged, or another model's, is refused.

        Args:
            path: a file that `save` or `read-twice ask --save-state` wrote.
            model: the model that wrote it. An index serves any model with its tokenizer.
            tokenizer: the tokenizer that it was written with.
            documents: those that it was made from, to check. A state needs them for `repeats`.
            encoding: of the plain text and HTML files among them.
            system, chat_template_kwargs: for an index, others than the saved ones. A state has read its own.
            slots: for an index, another number than the saved one.
            embedder: for an index, where its own is now, one to add if it has none, or None to leave it out.
            leaving_out: files in its folders that are no documents, such as a list of questions.
            refresh: false puts off following the files until the first question, as for removing some first.
        """
        saved = read_saved(path, model)
        given = _as_documents(documents, encoding)
        header = saved.header
        is_index = saved.format == INDEX_FORMAT
        header.require_fit(path, model, tokenizer, given)
        system = header.system if system is None else system
        variables = header.variables if chat_template_kwargs is None else chat_template_kwargs
        if not is_index:
            require(
                slots is None and embedder in (None, AUTO_EMBEDDER) and slots_of(model.config) is None,
                f"{path} holds a state and no index of documents, which selection needs. Read the text again.",
            )
            require(
                header.variables is None or (system, variables) == (header.system, header.variables),
                f"{path} holds a state that has read its own `system` and `chat_template_kwargs`. Leave them out.",
            )
        reader = cls(model, tokenizer, system=system, chat_template_kwargs=variables)
        if is_index:
            reader._memory = open_index(saved, model, reader.framer, given, slots, embedder)
        else:
            if (memory := state_memory(model, reader.framer, saved.format)) is None:
                raise ValueError(
                    f"{path} is not a saved state of a {model.config.model_type} model. Load the model that wrote it, "
                    "or read the text again."
                )
            memory.restore(saved, given)
            reader._memory = memory
        digests = document_digests(given) if given else header.documents
        reader._header = reader._header._replace(fingerprint=reader._checked_fingerprint(), documents=digests)
        names = [str(number + 1) for number in range(len(digests or [""]))]  # an earlier release's state has none
        reader._shelf = header.shelf or Shelf([*map(ShelfEntry, names)])
        if isinstance(reader._memory, RecurrentMemory | HybridMemory):
            reader._memory.count = len(reader._shelf.entries)
        reader._checksums[os.path.realpath(path)] = saved.fields.get("checksum")
        if leaving_out:
            reader._shelf, kept = reader._shelf.leaving_out(leaving_out)
            if len(kept) < len(reader._shelf.entries):
                reader._change(kept)
        if refresh:
            reader.refresh()
            _warn_of_stale(reader._stale, reader._stale)
        return reader


def _warn_of_stale(names: Iterable[str], stale: Mapping[str, str]) -> None:
    if described := [f"{name} is {stale[name]}" for name in sorted(names) if name in stale]:
        warnings.warn(
            f"{some_of(described)}, so its earlier text is used. Restore the file, or forget it with `remove` or "
            "--remove.",
            stacklevel=3,
        )


def with_memory(reader: Reader, memory: Memory) -> Reader:
    """Gives an empty reader another memory than the one that suits its model."""
    reader._memory = memory
    return reader


def rereader(reader: Reader, layout: str, max_length: int | None) -> Reader:
    """Makes an empty reader give each question a fresh prompt, with these options of `jrt_prompt`."""
    selector = reader._memory.selector if isinstance(reader._memory, IndexMemory) else None
    return with_memory(reader, FreshMemory(reader.model, reader.framer, selector, layout, max_length))


def _variables(tokenizer: PreTrainedTokenizerBase, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """As a file will give them back."""
    try:
        variables = json.loads(json.dumps({**(given or {})}))
    except TypeError:
        raise TypeError("`chat_template_kwargs` must be a dictionary of values that JSON can hold.") from None
    Renderer(tokenizer).require_variables(variables)
    return variables


def _in_groups(prompts: Iterable[Prompt]) -> Iterator[list[Prompt]]:
    """Each prompt may hold all the documents, so only a few are made at a time.

    Those of a group continue one state, even if another thread reads more in between.
    """
    group: list[Prompt] = []
    size = 0
    for prompt in prompts:
        if group and (size >= BATCH_TOKENS or prompt.state is not group[0].state):
            yield group
            group = []
            size = 0
        group.append(prompt)
        size += len(prompt.ids)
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
        require(has_text(document.text), f"Document {number} is empty; give one with text in it.")
    return documents


def _as_texts(name: str, given: str | Sequence[str]) -> list[str]:
    texts = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"`{name}` must be a string or a list of strings.")
    for text in texts:
        require_encodable(text, f"`{name}`")  # type: ignore[arg-type]
    return texts  # type: ignore[return-value]
