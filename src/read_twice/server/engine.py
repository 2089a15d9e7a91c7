"""The engine replaces the served model's `generate`: it selects or reuses a state for each job, and then generates."""

import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteriaList

from read_twice.chat.frame import Exchange
from read_twice.chat.renderer import Renderer
from read_twice.configuration.base import RecurrentConfig
from read_twice.generation.limits import warn_if_outrun
from read_twice.generation.plan import copies_of_prompt, plan_for_options, plan_reading
from read_twice.reader.continuing import generate_arguments
from read_twice.reader.file import INDEX_FORMAT
from read_twice.reader.index import selector_for
from read_twice.reader.memory import Request
from read_twice.reader.reader import Reader
from read_twice.selection.budget import Budget
from read_twice.selection.embedder import load_embedder
from read_twice.selection.select import Selector
from read_twice.selection.shorten import shorten
from read_twice.server.cache import LRUCache, StoredKeys, StoredStates
from read_twice.server.job import JOB, Job, RequestStatus
from read_twice.server.prompts import with_template
from read_twice.server.settings import ServerSettings, say
from read_twice.server.steering import Openings, Penalties, Stops
from read_twice.support.tensor_files import read_metadata

# What the server passes to `generate` beside the prompt. Its other options are in the job, checked.
SERVERS_OWN = ("streamer", "tokenizer", "cache_implementation")


class Engine:
    """Answers one request at a time."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, settings: ServerSettings) -> None:
        self.model, self.tokenizer, self.generate = model, tokenizer, model.generate
        embedder = None if settings.embedder is None else load_embedder(settings.embedder, model.device)
        templated = with_template(tokenizer, settings.chat_template)
        self.selector = selector_for(model, templated, settings.slots, embedder, finds_turns=True)
        self.store, self.lock = LRUCache(settings.cache_mib * 2**20), threading.Lock()
        is_ours = isinstance(model.config, RecurrentConfig)
        self.states = StoredStates(model, Renderer(tokenizer).special_ids, self.store) if is_ours else None
        for_an_index = {"slots": settings.slots, "embedder": embedder}
        self.readers = {name: self._open(path, for_an_index) for name, path in settings.documents.items()}

    def _open(self, path: str, for_an_index: dict[str, Any]) -> Reader:
        try:
            is_index = read_metadata(path).get("format") == INDEX_FORMAT
            return Reader.load(path, self.model, self.tokenizer, **(for_an_index if is_index else {}))
        except ValueError as error:
            raise ValueError(str(error) if path in str(error) else f"{path}: {error}") from None

    def notices(self) -> Iterator[str]:
        """What will be reused and what will not, for the log."""
        for name, reader in self.readers.items():
            yield f'To ask about the saved document of {reader.tokens:,} tokens, send a question with model="{name}".'
        cap = f"{self.store.capacity >> 20:,} MiB"
        if self.selector is not None:
            scorers = " and ".join(["BM25", *(f"the {encoder.name}" for encoder in self.selector.scorer.encoders)])
            yield f"Of a prompt over {self._budget(self.selector, {}).slots:,} tokens, {scorers} pick what is read."
        if not self.store.capacity:
            yield "Prompts are never reused, because --cache-mib is 0."
            return
        if self.selector is not None and self.selector.scorer.encoders:
            yield f"Their keys are reused, within {cap}."
        if self.states is None:
            yield "States are never reused, because this is not a JRT or GatedSSM model. See `read-twice convert`."
        else:
            yield from self._notices_of_states(self.states, cap)

    def _notices_of_states(self, states: StoredStates, cap: str) -> Iterator[str]:
        plan = plan_reading(self.model)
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
        with self.lock:
            status.require_waiting()
            arguments = self._about_document(job, status) if job.document else self._read(prompt, job, status)
            answer = self._answer(arguments | passed, job, given.get("stopping_criteria") or [])
        return torch.cat([prompt, answer.to(prompt.device)], dim=1)

    def _budget(self, selector: Selector, options: dict[str, Any]) -> Budget:
        return Budget(selector.slots, copies_of_prompt(self.model, options))

    def _read(self, prompt: Tensor, job: Job, status: RequestStatus) -> dict[str, Any]:
        """`generate`'s arguments: the passages that a long prompt needs, or a state with all that can be read ahead."""
        ids, reused, state = prompt[0].tolist(), 0, {}
        if self.selector is not None and not (budget := self._budget(self.selector, job.options)).fits(len(ids)):
            keys = StoredKeys(self.store, status)
            (short,) = shorten([ids], self.selector, budget, keys.encode)
            ids, reused = short.ids, keys.reused
            if keys.nbytes > self.store.capacity > 0:
                say(f"This prompt's keys take {keys.nbytes / 2**20:,.1f} MiB. Raise --cache-mib to keep them all.")
        elif self.states is not None:
            warn_if_outrun(self.model.config, len(ids))
            if obstacle := self.states.obstacle(plan_for_options(self.model, job.options), len(ids)):
                say(f"No state can serve this prompt, because {obstacle}.")
            else:
                state["cache"], reused = self.states.read(ids, status)
        status.report(prompt.shape[1], reused)
        return generate_arguments(self.model, self.tokenizer, [ids], (), job.options | state)

    def _about_document(self, job: Job, status: RequestStatus) -> dict[str, Any]:
        """`generate`'s arguments, as `Reader.ask` makes them."""
        *earlier, question = job.turns
        history = [Exchange(*pair) for pair in zip(earlier[::2], earlier[1::2], strict=True)]
        request = Request(question, history, copies=copies_of_prompt(self.model, job.options))
        prompt = self.readers[str(job.document)].prepare(request)
        status.report(prompt.reused + len(prompt.ids), prompt.reused)
        states = [] if prompt.state is None else [prompt.state]
        return generate_arguments(self.model, self.tokenizer, [prompt.ids], states, job.options)

    def _answer(self, arguments: dict[str, Any], job: Job, criteria: list[Any]) -> Tensor:
        """The new tokens, [1, length]."""
        width, processors = arguments["input_ids"].shape[1], LogitsProcessorList()
        if job.biases or job.frequency_penalty or job.presence_penalty:
            processors.append(Penalties(job, width))
        if job.openings:
            processors.append(Openings(job.openings, width))
        stops = StoppingCriteriaList([Stops(job, width, self.tokenizer), *criteria])
        if job.seed is not None:
            torch.manual_seed(job.seed)
        options = arguments | {"return_dict_in_generate": False}
        return self.generate(**options, logits_processor=processors, stopping_criteria=stops)[:1, width:]
