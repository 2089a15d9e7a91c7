"""Stands in for the served model's `generate`, and carries out each request's job from the store."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteriaList

from read_twice.chat.renderer import Renderer
from read_twice.configuration.base import RecurrentConfig
from read_twice.generation.plan import plan_reading
from read_twice.reader.frame import Exchange
from read_twice.reader.reader import Reader
from read_twice.reader.state_store import warn_if_outrun
from read_twice.reader.stores import Request
from read_twice.server.job import JOB, Job, RequestStatus
from read_twice.server.settings import ServerSettings, say
from read_twice.server.skims import StoredSkims
from read_twice.server.states import StoredStates
from read_twice.server.steering import Openings, Penalties, Stops
from read_twice.server.store import LRUCache

# What the server passes to `generate` beside the prompt. Its other options are in the job, checked.
SERVERS_OWN = ("streamer", "tokenizer", "cache_implementation")


class Engine:
    """Answers one request at a time."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, settings: ServerSettings) -> None:
        self.model, self.tokenizer, self.generate = model, tokenizer, model.generate
        self.slots = getattr(model.config, "slots", None)
        self.store, self.lock = LRUCache(settings.cache_mib * 2**20), threading.Lock()
        is_ours = isinstance(model.config, RecurrentConfig)
        self.states = StoredStates(model, Renderer(tokenizer).special_ids, self.store) if is_ours else None
        self.readers = {name: self._open(path) for name, path in settings.documents.items()}

    def _open(self, path: str) -> Reader:
        try:
            return Reader.load(path, self.model, self.tokenizer)
        except ValueError as error:
            raise ValueError(str(error) if path in str(error) else f"{path}: {error}") from None

    def notices(self) -> Iterator[str]:
        """What will be reused and what will not, for the log."""
        for name, reader in self.readers.items():
            yield f'To ask about the saved document of {reader.tokens:,} tokens, send a question with model="{name}".'
        if self.states is None:
            yield "Prompts are never reused, because this is not a JRT or GatedSSM model. See `read-twice convert`."
        elif not self.store.capacity:
            yield "Prompts are never reused, because --cache-mib is 0."
        else:
            yield from self._notices_of_reuse(self.states)

    def _notices_of_reuse(self, states: StoredStates) -> Iterator[str]:
        plan, cap = plan_reading(self.model), f"{self.store.capacity >> 20:,} MiB"
        if self.slots:
            yield f"Skims of prompts over {self.slots // plan.repeats:,} tokens are reused, within {cap}."
        shapes = [shape for block in states.backbone.layers for shape in block.state_shapes]
        size = 4 * sum(map(math.prod, shapes))  # in float32
        if obstacle := states.obstacle(plan, length=math.inf):
            yield f"States are never reused, because {obstacle}."
        elif size > self.store.capacity:
            yield f"States are never reused, because one takes {size / 2**20:,.1f} MiB. Raise --cache-mib."
        else:
            yield f"States of {size / 2**20:,.1f} MiB each are reused, within {cap}."
            if obstacle := states.obstacle(plan, length=1):
                yield f"Prompts that differ early, and short ones, reuse nothing, because {obstacle}."

    def __call__(self, *args: Any, **given: Any) -> Any:
        # transformers 5.17 sends the options as a config, and later releases one by one.
        config = given.get("generation_config")
        options = given if config is None else given | vars(config)
        if JOB not in options:
            return self.generate(*args, **given)
        job, prompt = Job(**options[JOB]), given["input_ids"]
        status, passed = RequestStatus(job.status), {name: options[name] for name in SERVERS_OWN if options.get(name)}
        with self.lock, self._skimming_from_the_store(status):
            status.require_waiting()
            inputs = self._about_document(job, status) if job.document else self._read(prompt, job, status)
            answer = self._answer(inputs | passed, job, given.get("stopping_criteria") or [])
        return torch.cat([prompt, answer.to(prompt.device)], dim=1)

    @contextmanager
    def _skimming_from_the_store(self, status: RequestStatus) -> Iterator[None]:
        if not self.slots:
            yield
            return
        skimmer = self.model.get_decoder().skimmer
        skimmer.keys = StoredSkims(self.store, status).keys
        try:
            yield
        finally:
            del skimmer.keys

    def _read(self, prompt: Tensor, job: Job, status: RequestStatus) -> dict[str, Any]:
        """`generate`'s inputs, with a state that holds all that can be read ahead."""
        inputs: dict[str, Any] = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
        length, reused = prompt.shape[1], 0
        if self.states is not None:
            plan = plan_reading(self.model, job.options.get("prompt_repeats"), job.options.get("prefix_strategy"))
            will_select = self.slots is not None and length > self.slots // plan.repeats
            warn_if_outrun(self.model.config, length)
            if not will_select and (obstacle := self.states.obstacle(plan, length)):
                say(f"No state can serve this prompt, because {obstacle}.")
            elif not will_select:
                inputs["cache"], reused = self.states.read(prompt[0].tolist(), status)
        status.report(length, reused)
        return inputs

    def _about_document(self, job: Job, status: RequestStatus) -> dict[str, Any]:
        """`generate`'s inputs, as `Reader.ask` makes them."""
        reader, (*earlier, question) = self.readers[str(job.document)], job.turns
        history = [Exchange(*pair) for pair in zip(earlier[::2], earlier[1::2], strict=True)]
        ids = reader._store.prompt(Request(question, history)).ids
        is_read_whole = self.slots is not None and reader.tokens < len(ids)
        reused = 0 if is_read_whole else reader.tokens
        status.report(reused + len(ids), reused)
        inputs, options = reader._store.batch([ids])
        return dict(inputs.to(self.model.device)) | options

    def _answer(self, inputs: dict[str, Any], job: Job, criteria: list[Any]) -> Tensor:
        """The new tokens, [1, length]."""
        width, processors = inputs["input_ids"].shape[1], LogitsProcessorList()
        if job.biases or job.frequency_penalty or job.presence_penalty:
            processors.append(Penalties(job, width))
        if job.openings:
            processors.append(Openings(job.openings, width))
        stops = StoppingCriteriaList([Stops(job, width, self.tokenizer), *criteria])
        if job.seed is not None:
            torch.manual_seed(job.seed)
        options = inputs | job.options | {"return_dict_in_generate": False}
        return self.generate(**options, logits_processor=processors, stopping_criteria=stops)[:1, width:]
