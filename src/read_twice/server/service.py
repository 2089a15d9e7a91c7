"""The loaded model, with all that it keeps between requests. Only the engine's thread uses it."""

import copy
import math
import random
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from read_twice.configuration.base import RecurrentConfig, slots_of
from read_twice.conversion.loading import load_model, load_tokenizer
from read_twice.documents.answers import end_tokens, generate_arguments, position_limit
from read_twice.documents.embedder import embedder_for
from read_twice.documents.index import selector_for
from read_twice.documents.reader import Reader
from read_twice.documents.stored_states import LRUCache, StoredStates
from read_twice.documents.vocabulary import vocabulary_from
from read_twice.runtime.choosing import Chooser
from read_twice.runtime.generate import prefill
from read_twice.runtime.layer_states import ANY_LENGTH
from read_twice.runtime.limits import warn_if_outrun
from read_twice.runtime.plan import copies_of_prompt, plan_for_options, plan_reading
from read_twice.server.answer import PartialAnswer, Penalties, Streaming
from read_twice.server.batch import Batch, Row
from read_twice.server.documents import Attachments, SavedDocuments
from read_twice.server.job import Channel, Delta, Job, Result, TooLong, require_short
from read_twice.server.logprobs import token_logprobs
from read_twice.server.prompts import Prepared, Prompter
from read_twice.server.settings import DEFAULT_MAX_TOKENS, MAX_UNBROKEN, ServerSettings, say
from read_twice.support.checks import require
from read_twice.text.templates import set_chat_template

Pause = Callable[[], None]  # lets other requests go on, and raises ClientLeft if this one's client has
SAVE_IT = "Shorten it, or save the text with `read-twice ask --slots N --save-state` and serve that with --state."
STEPWISE_MODES = ("greedy_search", "sample")


class Service:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.model = load_model(settings.model, **settings.loading)
        self.tokenizer = load_tokenizer(settings.model, self.model.config)
        templated = copy.copy(self.tokenizer)  # saved documents keep the template that they were read with
        if settings.chat_template is not None:
            set_chat_template(templated, settings.chat_template)
        self.embedder = embedder_for(settings.embedder, templated, self.model.device)
        self._embedder_source = settings.embedder
        if self.embedder is not None and not self.embedder.is_default:
            self._embedder_source = self.embedder.model  # so that it is loaded only once
        has_slots = settings.slots or slots_of(self.model.config)
        self.selector = selector_for(
            self.model, templated, settings.slots, self._embedder_source if has_slots else None
        )
        self.prompter = Prompter(self.model, templated, self.selector, settings)
        self.store = LRUCache(settings.cache_mib * 2**20)
        is_ours = isinstance(self.model.config, RecurrentConfig)
        vocabulary = vocabulary_from(self.tokenizer)

        def ends_line(token: int) -> bool:
            return vocabulary.describe([token])[0].newlines > 0

        marks = self.prompter.renderer.special_ids
        self.states = StoredStates(self.model, marks, self.store, ends_line) if is_ours else None
        self.batch = Batch(self.model) if is_ours else None
        self._seeds = random.Random(settings.seed)  # for requests that have none
        self.saved = SavedDocuments(
            self.model, self.tokenizer, settings.documents, slots=settings.slots, embedder=self._embedder_source
        )
        self.attachments = Attachments(self.model, templated, has_slots, self._embedder_source, settings)

    # The log at start-up

    def notices(self) -> Iterator[str]:
        """What will be reused and what will not."""
        for name, reader in self.saved.readers.items():
            yield f'To ask about the saved document of {reader.tokens:,} tokens, send a question with model="{name}".'
        cap = f"{self.store.capacity >> 20:,} MiB"
        if self.selector is not None:
            yield f"Tools, and passages of saved documents, are picked to fit {self.selector.slots:,} tokens."
        if not self.store.capacity:
            yield "Prompts are never reused, because --cache-mib is 0."
            return
        if self.states is None:
            yield (
                "States are never reused, and requests are decoded one by one, because this is not a JRT or GatedSSM "
                "model. See `read-twice convert`."
            )
        else:
            yield from self._notices_of_states(self.states, cap)

    def _notices_of_states(self, states: StoredStates, cap: str) -> Iterator[str]:
        plan = plan_reading(self.model)
        shapes = [shape for block in states.backbone.layers for shape in block.state_shapes]
        size = (2 if getattr(self.model.config, "window_dtype", None) else 4) * sum(map(math.prod, shapes))
        if obstacle := states.obstacle(plan, length=math.inf):
            yield f"States are never reused, because {obstacle}."
        elif any(ANY_LENGTH in shape for shape in shapes):
            yield f"States, which grow with their prompts, are reused within {cap}."
        elif size > self.store.capacity:
            yield f"States are never reused, because one takes {size / 2**20:,.1f} MiB. Raise --cache-mib."
        else:
            yield f"States of {size / 2**20:,.1f} MiB each are reused, within {cap}."
            if obstacle := states.obstacle(plan, length=1):
                yield f"Prompts that differ early, and short ones, reuse nothing, because {obstacle}."

    # Answering

    def start(self, job: Job, channel: Channel, pause: Pause) -> None:
        """Reads the prompt. The answer then joins the batch, or if it cannot is written here."""
        result = Result()
        job = replace(job, seed=self._seeds.getrandbits(62) if job.seed is None else job.seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            reader, was_read = self._reader(job, pause)
            prepared = self.prompter.prepare(job, reader)
            if prepared.document is not None:
                result.sources = prepared.document.sources
                result.found = prepared.document.found
            if (settled := prepared.tools.settled) is not None:
                channel.send(Delta("", settled.text))
                return channel.finish(replace(result, text=settled.text, calls=settled.calls, warnings=_said(caught)))
            result.shown = [tool["name"] for tool in prepared.tools.shown]
            ids, state = self._read_ahead(job, prepared, result, pause)
            if not was_read:
                result.cached_tokens = 0
            job = replace(job, options=job.options | {"max_new_tokens": self._longest_answer(job, len(ids), prepared)})
            states = [] if prepared.document is None or prepared.document.state is None else [prepared.document.state]
            arguments = generate_arguments(self.model, self.tokenizer, [ids], states, job.options | state)
            answer = PartialAnswer(job, prepared, result, self.prompter.guard, channel)
            answer.limits = None if self.states is None else self.states.backbone.limits
            arguments |= self._steering(answer, arguments["input_ids"].shape[1])
            if job.echoes:
                answer.echo = job.prompt if isinstance(job.prompt, str) else self.tokenizer.decode(ids)
                channel.send(Delta("", answer.echo))
            is_plain = job.logprobs is None and job.options["max_new_tokens"]
            row = self._as_row(answer, arguments) if is_plain else None
            if row is None:
                self._write_alone(answer, arguments, pause)
            else:
                plan = arguments.get("reading_plan") or plan_for_options(self.model, job.options)
                cache, logits = prefill(self.model, row.ids, cache=arguments.get("cache"), plan=plan)
            if job.logprobs is not None:
                result.logprobs = token_logprobs(self.model, self.tokenizer, job, ids, answer.ids, pause)
        result.warnings = _said(caught)
        if row is None or self.batch is None:
            return answer.finish()
        row.write(logits)
        self.batch.join(row, cache)

    def _reader(self, job: Job, pause: Pause) -> tuple[Reader | None, bool]:
        """That of the job's documents, if it has any, and whether they had been read before it came."""
        require(not (job.files and job.document), "A saved document takes no further files. Send them to the model.")
        if job.files:
            return self.attachments.reader(job.owner, job.files, pause)
        require(job.document or job.whole is None, "`whole` needs a saved document, or a file in a message.")
        return None if job.document is None else self.saved.current(job.document), True

    def _read_ahead(
        self, job: Job, prepared: Prepared, result: Result, pause: Pause
    ) -> tuple[list[int], dict[str, Any]]:
        """The prompt's ids, and as `generate`'s `cache` any state that has read their start."""
        ids = prepared.ids
        document = prepared.document
        result.prompt_tokens = len(ids)
        state = {}
        is_repeated = copies_of_prompt(self.model, job.options) > 1 or copies_of_prompt(self.model, {}) > 1
        require(job.logprobs is None or not is_repeated, "A prompt that is read twice has no `logprobs`. Drop one.")
        if document is not None and document.reused:
            result.prompt_tokens = document.reused + len(ids)
            result.cached_tokens = document.reused
        elif self.states is not None:
            try:
                self.states.backbone.limits.require_readable(len(ids))
            except ValueError as error:
                raise TooLong(str(error)) from None
            warn_if_outrun(self.model.config, len(ids))
            self._longest_answer(job, len(ids), prepared)  # refuses before the work
            if obstacle := self.states.obstacle(plan_for_options(self.model, job.options), len(ids)):
                say(f"No state can serve this prompt, because {obstacle}.")
            else:
                state["cache"], result.cached_tokens = self.states.read(ids, pause, job.owner)
                is_kept = state["cache"].nbytes <= self.store.capacity
                result.stored_tokens = is_kept * (state["cache"].get_seq_length() - result.cached_tokens)
        require_short(
            state or len(ids) * copies_of_prompt(self.model, job.options) <= MAX_UNBROKEN,
            f"This prompt must be read in one go, which may take at most {MAX_UNBROKEN:,} tokens. {SAVE_IT}",
        )
        return ids, state

    def _longest_answer(self, job: Job, prompt_length: int, prepared: Prepared) -> int:
        usual = max(self.model.generation_config.max_new_tokens or 0, DEFAULT_MAX_TOKENS)
        wanted = job.options.get("max_new_tokens", usual)
        limit = self.settings.max_length or position_limit(self.model)
        if prepared.document is not None and prepared.document.state is not None:
            prompt_length += prepared.document.reused
        require_short(
            limit is None or prompt_length < limit,
            f"The prompt has {prompt_length:,} tokens, and with its answer may have {limit}. {SAVE_IT}",
        )
        return wanted if limit is None else min(wanted, limit - prompt_length)

    def _steering(self, answer: PartialAnswer, width: int) -> dict[str, Any]:
        """`generate`'s processors and end tokens. It tells the answer of those too."""
        job = answer.job
        prompter = answer.prepared.prompter
        processors = LogitsProcessorList()
        if job.biases or job.frequency_penalty or job.presence_penalty:
            processors.append(Penalties(job, width))
        if prompter is None:
            ends = job.options.get("eos_token_id", end_tokens(self.model, self.tokenizer))
        else:
            require("eos_token_id" not in job.options, "Calls and JSON end in their own way. Drop `eos_token_id`.")
            ends = self.prompter.caller_of(job.owner).ends(prompter)
            processors += self.prompter.caller_of(job.owner).processors(prompter, [answer.prepared.tools])
        answer.ends = torch.as_tensor(ends).flatten().tolist()
        stops = {"eos_token_id": answer.ends, "pad_token_id": answer.ends[0]} if answer.ends else {}
        return stops | {"logits_processor": processors, "return_dict_in_generate": False}

    def _as_row(self, answer: PartialAnswer, arguments: dict[str, Any]) -> Row | None:
        """Has `generate` prepare its loop without running it. None if that is no plain loop of single steps."""
        if self.batch is None or plan_for_options(self.model, answer.job.options).iterative:
            return None
        rows: list[Row] = []

        def keep(
            model: Any,
            input_ids: Tensor,
            logits_processor: LogitsProcessorList,
            stopping_criteria: StoppingCriteriaList,
            generation_config: GenerationConfig,
            **_: Any,
        ) -> None:
            is_guided = generation_config.guidance_scale not in (None, 1)
            if generation_config.get_generation_mode() in STEPWISE_MODES and not is_guided:
                generator = torch.Generator(input_ids.device).manual_seed(answer.job.seed or 0)
                chooser = Chooser(logits_processor, bool(generation_config.do_sample), generator)
                rows.append(Row(answer, input_ids, chooser, stopping_criteria))

        fresh = {name: value for name, value in arguments.items() if name not in ("cache", "reading_plan")}
        self.model.generate(**fresh, custom_generate=keep)
        return rows[0] if rows else None

    def _write_alone(self, answer: PartialAnswer, arguments: dict[str, Any], pause: Pause) -> None:
        if not arguments["max_new_tokens"]:
            return
        streaming = Streaming(answer, arguments["input_ids"].shape[1], pause)
        has_beams = (arguments.get("num_beams") or self.model.generation_config.num_beams or 1) > 1
        arguments |= {"stopping_criteria": StoppingCriteriaList([streaming])} | (
            {} if has_beams else {"streamer": streaming}
        )
        with torch.random.fork_rng():  # so a request that runs while this one pauses leaves its draws as they were
            torch.manual_seed(answer.job.seed or 0)
            written = self.model.generate(**arguments)
        if has_beams:
            streaming.put(written[0])


def _said(caught: list[warnings.WarningMessage]) -> list[str]:
    """The warnings for a reply, which also go to the log."""
    texts = list(dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning))
    for text in texts:
        say(f"warning: {text}")
    return texts
