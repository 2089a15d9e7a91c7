"""The memory that selects: it keeps tokens and the scorers' keys, and makes each question a short prompt.

Its file is safetensors, of the `format` read-twice-skim. Beside `version`, `checksum`, `slots` and the header, it has:

    names, kinds           metadata: each document's name, and whether it is text, a table, a log and so on
    pages, titles          metadata: the line on which each page starts; how many first tokens hold each name
    scorers                metadata: the embedder's name, its prompts and its vector for one fixed text, or `auto` while
                           the documents fit the slots
    ids, units, sizes      all documents' tokens; their `Unit`s, field by field; how many of those each document has
    keys.{scorer}.{block}  float16

Versions up to 3 have no headings until a file is read again.
"""

import itertools
import json
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.base import MIN_SLOTS, slots_of
from read_twice.conversion.migrate import upgrade_index
from read_twice.documents.answers import longest_prompt, reach_of
from read_twice.documents.corpus import Corpus, Encoder, Revision, SplitText
from read_twice.documents.embedder import AUTO_EMBEDDER, Embedder, EmbedderSource, embedder_for, load_embedder
from read_twice.documents.file import INDEX_FORMAT, UNREADABLE, VERSIONS, SavedFile, another_document
from read_twice.documents.matching import is_answerable, substance_of
from read_twice.documents.memory import Change, Passage, Plan, Prompt, Request, cited
from read_twice.documents.outline import Roles, roles_of, split_units
from read_twice.documents.passages import Excerpt
from read_twice.documents.queries import referred_to, refers_back
from read_twice.documents.rows import with_labelled_rows
from read_twice.documents.scope import FileNames, is_about_everything, may_span_records
from read_twice.documents.select import Budget, Frame, Lead, Selector, select
from read_twice.documents.units import NO_PARENT, Unit, split_sentences, stripped
from read_twice.documents.vocabulary import blank_line, vocabulary_from
from read_twice.support.checks import require, require_integer
from read_twice.support.tensor_files import damaged_file, numbered_tensors
from read_twice.text.files import Document
from read_twice.text.frame import Exchange, Framer
from read_twice.text.kinds import JSON_KIND, LOG_KIND, PLAIN_KIND, is_prose
from read_twice.text.prompt import LAYOUTS, prompt_text

MAX_TOKENS = 2**22  # in all documents
TYPESETTING = {0xAD: None} | {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
LONGEST_QUESTION = 2**16  # characters
MANY_RECORDS = 3  # that match a question alike, from which a count or a comparison needs them all
POINTER = "According to the text above, "
NO_MATCH = "Nothing in the documents matches this question well."
TOO_LONG = (
    "This question needs all of {what}, about {tokens:,} tokens, and the model can read {room:,}. Name a shorter file "
    "in the question, ask about one fact, or use a model with a longer context."
)
EMBEDDER_NEEDS_SLOTS = "An embedder picks passages to fill the slots; give `slots`, or --slots, too."


def selector_for(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, slots: int | None, embedder: EmbedderSource | None
) -> Selector | None:
    """How to select for any causal model, or None if neither the caller nor its config gives slots."""
    slots = slots_of(model.config) if slots is None else slots
    if slots is None:
        require(embedder in (None, AUTO_EMBEDDER), EMBEDDER_NEEDS_SLOTS)
        return None
    require_integer("slots", slots, MIN_SLOTS)
    most = longest_prompt(model) or slots
    require(slots <= most, f"This model reads at most {most:,} tokens, not {slots:,}. Lower the slots to that.")
    scoring = embedder_for(embedder, tokenizer, model.device)
    return Selector(slots, vocabulary_from(tokenizer), blank_line(tokenizer), scoring)


def composed(text: str) -> str:
    """A word must match whether its accents are characters of their own or not, and with or without ligatures."""
    return unicodedata.normalize("NFC", text).translate(TYPESETTING)


class Label(NamedTuple):
    """What an index knows of a text beside its tokens. `title` counts the first of those, which hold its name."""

    name: str
    pages: Sequence[int]
    title: int = 0
    kind: str = PLAIN_KIND


class IndexMemory:
    """`labels` belong to the corpus's texts. `reach` is the longest prompt for a question about all the text."""

    def __init__(self, framer: Framer, selector: Selector, reach: int) -> None:
        self.reach = max(reach, selector.slots)
        self.framer = framer
        self.selector = selector
        self.corpus = Corpus(selector.vocabulary)
        self.slots: int | None = selector.slots
        self.holds_model_output = False
        self.labels: list[Label] = []
        self.tokens = 0
        self._has_data = False
        self._latest_part: tuple[list[int], IndexMemory] | None = None

    @property
    def nbytes(self) -> int:
        keys = sum(block.nbytes for blocks in self.corpus.stored.values() for block in blocks)
        return keys + 4 * (len(self.corpus.tokens) - len(self.labels) + len(Unit._fields) * len(self.corpus.units))

    def hold(self, corpus: Corpus, labels: list[Label]) -> None:
        self.corpus = corpus
        self.labels = labels
        self.tokens = len(corpus.tokens) - sum(1 + label.title for label in labels)
        self._has_data = not all(is_prose(label.name, label.kind) for label in labels)
        self._latest_part = None
        vars(self).pop("_names", None)

    def change(self, plan: Plan, commit: Callable[[Plan], None]) -> None:
        """Counts all the tokens first, since encoding takes far longer."""
        documents = [new for _, new in plan if new is not None]
        kept = sum(len(self.corpus.texts[old].ids) for old, new in plan if new is None and old is not None)
        if sum(len(document.text) for document in documents) > MAX_TOKENS:
            self.tokenized(documents, kept)  # refuses too many before any is parsed
        roles = [roles_of(document.text.rstrip(), document.kind) for document in documents]
        documents = [
            document._replace(text=with_labelled_rows(document.text.rstrip(), own, document.kind))
            for document, own in zip(documents, roles, strict=True)
        ]
        split = map(self._split, documents, roles, self.tokenized(documents, kept))
        new = dict(zip((place for place, change in enumerate(plan) if change.new is not None), split, strict=True))
        revision = Revision(self.corpus, self._encoders_for(kept + sum(len(text.ids) for text, _ in new.values())))
        try:
            revision.encode([(plan[place].old, text) for place, (text, _) in new.items()])
        except KeyboardInterrupt:
            finished = dict(itertools.islice(new.items(), revision.finished))
            self._commit(plan, finished, revision, commit)
            raise
        self._commit(plan, new, revision, commit)

    def _encoders_for(self, tokens: int) -> list[Encoder]:
        """Those whose keys are kept for documents of this size. Documents that fit the slots need none."""
        if tokens <= self.selector.slots and not self.corpus.stored:
            return []
        encoders = self.selector.scorer.encoders
        for encoder in encoders:
            if self.corpus.texts and encoder.name not in self.corpus.stored:
                self.corpus.store_keys(encoder)
        return encoders

    def _commit(
        self, plan: Plan, new: dict[int, tuple[SplitText, Label]], revision: Revision, commit: Callable[[Plan], None]
    ) -> None:
        """`new` has the finished texts, by their places in the plan. In place of any other, the old one stays."""
        done = {n: change if n in new else Change(change.old) for n, change in enumerate(plan)}
        done = {n: change for n, change in done.items() if change != Change(None)}
        labels = [new[n][1] if n in new else change.kept_from(self.labels) for n, change in done.items()]
        self.hold(revision.corpus([None if n in new else change.old for n, change in done.items()]), labels)
        commit(list(done.values()))

    def tokenized(self, documents: Sequence[Document], count: int = 0) -> list[list[int]]:
        """`count` tokens have been read before."""
        all_ids: list[list[int]] = []
        texts = (composed(document.text.rstrip()) for document in documents)
        for document, pieces in zip(documents, self.framer.guard.each(texts), strict=True):
            all_ids.append([])
            for piece in pieces:
                count += len(piece)
                require(
                    count <= MAX_TOKENS,
                    f"With {document.name or 'this text'}, there are more than the {MAX_TOKENS:,} tokens that can be "
                    "indexed. Read fewer or shorter documents.",
                )
                all_ids[-1] += piece
        return all_ids

    def _split(self, document: Document, roles: Roles, own_ids: list[int]) -> tuple[SplitText, Label]:
        """A name that says something stands before the text, as the heading of all its headings."""
        name = document.name or ""
        longest = Budget(self.selector.slots).longest_unit
        short_name = " ".join(composed(Path(name).name if document.origin else name).split())
        has_title = any(map(str.isalpha, short_name))
        title = self.framer.guard.plain(short_name)[1 - longest // 2 :] + self.selector.separator
        title = title if has_title else []
        ids = title + own_ids
        tokens = self.selector.vocabulary.describe(ids)
        units = split_units(tokens, range(len(title), len(ids)), longest, roles, 0 if title else NO_PARENT)
        units = units or split_sentences(tokens, stripped(tokens, range(len(title), len(ids))), longest)
        require(units, f"The document {name} holds nothing that this model's tokenizer can read. Leave it out.")
        units = [Unit(0, len(title))] * has_title + units
        return SplitText(ids, tokens, units), Label(name, document.pages, len(title), document.kind)

    @cached_property
    def _names(self) -> FileNames:
        return FileNames([label.name for label in self.labels])

    def prompt(self, request: Request) -> Prompt:
        """From the files that the question names, or that the one before it did, or else from all."""
        require(len(request.wording) <= LONGEST_QUESTION, f"A question may have {LONGEST_QUESTION:,} characters.")
        texts = (request.wording, *reversed(self._referred_to(request)))
        named = next(filter(None, (self._names.named_in(composed(text))[0] for text in texts)), [])
        is_only_a_name = bool(named) and not request.history and not self._substance(request.wording)
        if request.whole is None and (is_only_a_name or is_about_everything(request.wording)):
            request = request._replace(whole=True)
        prompt = self._part(named)._prompt(request)
        return prompt._replace(reused=self.tokens) if prompt.reused else prompt

    def _part(self, indices: list[int]) -> "IndexMemory":
        """The memory of these texts alone. Without any, of all."""
        if len(indices) in (0, len(self.labels)):
            return self
        if self._latest_part is None or self._latest_part[0] != indices:
            part = IndexMemory(self.framer, self.selector, self.reach)
            part.hold(self.corpus.part(indices), [self.labels[index] for index in indices])
            self._latest_part = indices, part
        return self._latest_part[1]

    def _prompt(self, request: Request) -> Prompt:
        budget = Budget(self.selector.slots, request.copies)
        if budget.fits(len(self.corpus.tokens)) and budget.fits(len((whole := self._with_everything(request)).ids)):
            everything = [list(range(len(self.corpus.units)))]
            leads = [Lead(self._searched(request.wording), everything)]
            is_general = request.whole or not self._substance(request.wording)
            return whole if is_general else self._judged(whole, request, leads)
        if request.whole and (entire := self._read_whole(request)).found:
            return entire
        scorer = request.scorer or self.selector.scorer
        (selection,) = select([self._frame(request, budget)], self.corpus, scorer, budget, request.floor)
        sources = [passage for excerpt in selection.excerpts if (passage := self._cite(excerpt)).text]
        picked = Prompt(selection.ids, sources, reused=self.tokens)
        if not request.whole:
            picked = self._judged(picked, request, selection.leads)
            may_need_all = request.whole is None and picked.found and may_span_records(request.wording)
            if not may_need_all or (text := self._text_of_many_records(selection.leads[0])) is None:
                return picked
            if (entire := self._part([text])._read_whole(request)).found:
                return entire
        return picked._replace(found=False, reason=entire.reason, is_partial=True)

    def _judged(self, prompt: Prompt, request: Request, leads: Sequence[Lead]) -> Prompt:
        """A follow-up that says nothing of its own, such as "why?", is judged by the question that it follows."""
        earlier = self._referred_to(request)
        if earlier and not self._substance(request.wording):
            leads = [lead._replace(query=self._searched(" ".join(earlier))) for lead in leads]
        found = bool(prompt.sources) and any(
            is_answerable(self.corpus, *lead, self.selector.embedder) for lead in leads
        )
        return prompt._replace(found=found, reason=None if found else NO_MATCH)

    def _text_of_many_records(self, lead: Lead) -> int | None:
        """The table, log or JSON of the best unit, if several of its records have as many of the question's words."""
        corpus = self.corpus
        if not lead.blocks:
            return None
        best = lead.blocks[0][0]
        text = corpus.text_at(corpus.units[best].start)
        near = [corpus.units[unit] for unit in (best, *corpus.above(best))]
        is_in_a_table = any(not unit.binds and unit.parent != NO_PARENT for unit in near[1:])
        is_a_header = not near[0].binds and corpus.parents[best + 1 : best + 2] == [best] and bool(near[1:])
        if not (is_in_a_table or is_a_header or self.labels[text].kind in (LOG_KIND, JSON_KIND)):
            return None
        has = corpus.words.occurrences(substance_of(corpus, lead.query))[0] > 0
        first = sum(len(earlier.units) for earlier in corpus.texts[:text])
        alike = has[first : first + len(corpus.texts[text].units), has[best]].all(1)
        return text if int(alike.sum()) >= MANY_RECORDS else None

    def _read_whole(self, request: Request) -> Prompt:
        """Beyond the slots, as far as the model reaches."""
        room = (self.reach - min(request.answer_tokens, self.reach // 2)) // request.copies
        tokens = self.tokens * request.repeats
        if tokens <= room:
            whole = self._with_everything(request)
            if (tokens := len(whole.ids)) <= room:
                return whole
        what = self.labels[0].name if len(self.labels) == 1 and self.labels[0].title else "the text"
        return Prompt([], [], found=False, reason=TOO_LONG.format(what=what, tokens=tokens, room=room))

    def _posed(self, request: Request) -> Request:
        """As the model sees it. After data or code, a small model takes a bare question for one about itself."""
        is_usual = self.framer.is_chat and not request.cue and request.layout == LAYOUTS[0]
        if not (self._has_data and is_usual) or request.whole:
            return request
        return request._replace(question=POINTER + request.question + "?" * request.question[-1:].isalnum())

    def _framer_for(self, request: Request) -> Framer:
        return self.framer.with_system(request.system) if request.system else self.framer

    def _with_everything(self, request: Request) -> Prompt:
        """The prompt that the model would get without slots, but for the documents' names where there are several."""
        corpus = self.corpus
        sources = []
        for start, text, label in zip(corpus.starts, corpus.texts, self.labels, strict=True):
            title = [range(start, start + label.title)] if label.title and self.labels[1:] else []
            sources.append(self._cite(Excerpt(range(start + label.title, start + len(text.ids)), title)))
        whole = "\n\n".join(part for source in sources for part in (source.context, source.text) if part)
        message = prompt_text(whole, self._posed(request).question, request.cue, request.repeats, request.layout)
        return Prompt(self._framer_for(request).whole(message, request.history).tolist(), sources, found=True)

    def _query(self, text: str) -> list[int]:
        return self.framer.guard.plain(composed(text))

    def _searched(self, question: str) -> list[int]:
        """A file's name has narrowed the search already, and would match all of that file alike."""
        return self._query(self._names.named_in(composed(question))[1].strip())

    def _substance(self, question: str) -> list[int]:
        return substance_of(self.corpus, self._searched(question))

    def _referred_to(self, request: Request) -> list[str]:
        asked = [*(question for question, _ in request.history), request.wording]
        described = self.selector.vocabulary.describe
        return [asked[n] for n in referred_to(len(asked) - 1, lambda n: refers_back(described(self._query(asked[n]))))]

    def _frame(self, request: Request, budget: Budget) -> Frame:
        """With the latest exchanges that fit."""
        framer = self._framer_for(request)
        separator = self.selector.separator
        asked = framer.guard.plain(self._posed(request).question)

        def around(history: Sequence[Exchange]) -> tuple[list[int], list[int]]:
            before, after = framer.around(history, self._posed(request).wording, is_first=False)
            first_asking = asked + separator if request.layout != LAYOUTS[0] else []
            return framer.start(before) + first_asking, framer.guard.encode(after)

        before, after = around(())
        bare = len(before)
        longest = budget.frame - len(after)
        for count in range(1, len(request.history) + 1):
            longer = around(request.history[-count:])
            if len(longer[0]) > min(bare + (budget.last_exchange if count == 1 else budget.history), longest):
                break
            before, after = longer
        earlier = self._searched("\n\n".join(self._referred_to(request)))[: budget.question]
        queries = [self._searched(request.wording) or self._query(request.wording)]
        return Frame(before, after, separator, queries, request.repeats, asked + separator, earlier)

    def _cite(self, excerpt: Excerpt) -> Passage:
        index = self.corpus.text_at(excerpt.span.start)
        label = self.labels[index]
        body = self.corpus.starts[index] + self.labels[index].title
        span = stripped(self.corpus.tokens, range(max(body, excerpt.span.start), excerpt.span.stop))
        line = 1 + self.corpus.line_at(span.start) - self.corpus.line_at(body)
        passage = cited(self._text(span) if span else "", label.name, label.pages, line)
        return replace(passage, context="\n".join(map(self._text, excerpt.context)))

    def _text(self, span: range) -> str:
        return self.framer.tokenizer.decode(self.corpus.ids_of(span), clean_up_tokenization_spaces=False).strip()

    def contents(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        texts = self.corpus.texts
        numbers: dict[str, list[Any]] = {
            "ids": [token for text in texts for token in text.ids],
            "units": [unit for text in texts for unit in text.units],
            "sizes": [(len(text.ids), len(text.units)) for text in texts],
        }
        tensors = {name: torch.tensor(values, dtype=torch.int32) for name, values in numbers.items()}
        for name, blocks in self.corpus.stored.items():
            tensors |= {f"keys.{name}.{number}": block for number, block in enumerate(blocks)}
        embedder = self.selector.embedder
        scorers: dict[str, Any] = {}
        if embedder is not None:
            is_unused_default = embedder.is_default and not self.corpus.stored
            scorers[embedder.name] = AUTO_EMBEDDER if is_unused_default else embedder.identity()
        names, pages, titles, kinds = zip(*self.labels, strict=True)
        fields: dict[str, Any] = {"names": names, "pages": pages, "titles": titles, "kinds": kinds}
        fields |= {"slots": self.slots, "scorers": scorers}
        metadata = {"format": INDEX_FORMAT, "version": str(VERSIONS[INDEX_FORMAT])}
        return tensors, metadata | {name: json.dumps(value) for name, value in fields.items()}


def open_index(
    saved: SavedFile,
    model: PreTrainedModel,
    framer: Framer,
    documents: Sequence[Document],
    slots: int | None,
    embedder: EmbedderSource | None,
) -> IndexMemory:
    """Opens an index with the file's own slots and embedder, unless others are given, as `Reader.load` describes."""
    metadata, tensors = upgrade_index(saved.path, saved.fields, saved.tensors, model, framer.tokenizer)
    try:
        fields = {name: json.loads(metadata[name]) for name in ("slots", "scorers")}
        columns = (json.loads(metadata[name]) for name in ("names", "pages", "titles", "kinds"))
        labels = [Label(*own) for own in zip(*columns, strict=True)]
        lengths, counts = tensors["sizes"].T.tolist()
        texts = list(zip(tensors["ids"].split(lengths), tensors["units"].split(counts), strict=True))
        identity = dict(fields["scorers"]).get(Embedder.name)
        if identity not in (None, AUTO_EMBEDDER):
            identity = {name: identity[name] for name in ("source", "options", "probe")}
    except (*UNREADABLE, RuntimeError):
        raise damaged_file(saved.path, "its index cannot be read") from None

    source = _embedder_to_use(saved, identity, embedder, model.device)
    selector = selector_for(model, framer.tokenizer, slots or fields["slots"], source)
    assert selector is not None
    keys = numbered_tensors(tensors, f"keys.{Embedder.name}.{{}}") if selector.embedder is not None else []
    if selector.embedder is not None and keys:
        require(
            selector.embedder.has_identity(identity),
            f"{saved.path} was written with another embedder. Give the one that wrote it, or read the text again.",
        )

    split = []
    for own_ids, own_units in texts:
        ids = own_ids.tolist()
        split.append(SplitText(ids, selector.vocabulary.describe(ids), [Unit(*row) for row in own_units.tolist()]))
    if documents and saved.header.documents is None:
        given = (unicodedata.normalize("NFC", document.text.rstrip()) for document in documents)
        require([*map(framer.guard.plain, given)] == [text.ids for text in split], another_document(saved.path))

    corpus = Corpus(selector.vocabulary)
    corpus.add(split, {Embedder.name: keys} if keys else None)
    if selector.embedder is not None and not keys and sum(lengths) > selector.slots:
        corpus.store_keys(selector.embedder)
    memory = IndexMemory(framer, selector, reach_of(model))
    memory.hold(corpus, labels)
    return memory


def _embedder_to_use(
    saved: SavedFile, identity: Any, given: EmbedderSource | None, device: torch.device
) -> EmbedderSource | None:
    """`identity` is what the file says of its embedder: None, "auto", or how to load it."""
    if not isinstance(identity, dict):
        return identity if given == AUTO_EMBEDDER else given
    if given is None or isinstance(given, torch.nn.Module):
        return given
    source = identity["source"] if given == AUTO_EMBEDDER else given
    require(source, f"{saved.path} was written with an embedder that has no name. Give it again.")
    return load_embedder(source, device, **identity["options"])
