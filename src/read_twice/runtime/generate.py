"""`generate` and `prefill` for recurrent models: transformers' loops or ours, around a prompt that reading.py reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation import GenerateDecoderOnlyOutput, UnbatchedClassifierFreeGuidanceLogitsProcessor

from read_twice.kernels.layer_ops.op import is_plain_inference, runs_natively
from read_twice.runtime.cache import RecurrentCache, either_cache
from read_twice.runtime.choosing import Chooser
from read_twice.runtime.decoding import Decoder, adaptive_threads, sync_torch_threads, write_tokens
from read_twice.runtime.hooks import is_watched
from read_twice.runtime.plan import ReadingPlan, first_given, plan_for_options, plan_reading, with_prompt_arguments
from read_twice.support.checks import require

# transformers hands its hooks nothing of ours. A model argument would do, but it copies those to an assistant model.
_running: "ContextVar[GenerateCall | None]" = ContextVar("generate_call", default=None)


@dataclass
class GenerateCall:
    """It belongs to one thread, and an assistant's `generate` inside it has its own.

    Attributes:
        plan: how the prompt is read.
        cache: the state that the call advances.
        is_callers: whether the caller passed that cache in.
        encoder_length: the model's cap on a prefix.
        is_kept: whether the caller will see it afterwards.
        watches_stops: whether the padding that stopped rows are fed must be kept out of the cache.
        prompt_width: the caller's columns, once the first step has been prepared.
        stopped: [rows], those that have stopped.
        padded: [rows], those that had stopped one step earlier, so that their newest token is padding.
        live_mask: [rows, columns], for iterative encoding: the mask so far, without that padding.
    """

    plan: ReadingPlan
    cache: RecurrentCache
    is_callers: bool
    encoder_length: int | None
    is_kept: bool = False
    watches_stops: bool = False
    prompt_width: int | None = None
    stopped: Tensor | None = None
    padded: Tensor | None = None
    live_mask: Tensor | None = None

    @staticmethod
    def current() -> "GenerateCall | None":
        return _running.get()

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)

    def note_stops(self, done: Tensor) -> None:
        self.padded = self.stopped
        self.stopped = done if self.stopped is None else done | self.stopped

    def step_arguments(self, input_ids: Tensor, mask: Tensor | None) -> dict[str, Any]:
        """What replaces the loop's own arguments for its next forward call. `input_ids` is the whole sequence."""
        whole_sequence = {"next_sequence_length": None, "is_first_iteration": True}
        if self.prompt_width is None:
            self.prompt_width = input_ids.shape[1]
            return whole_sequence | {"reading_plan": self.plan}
        if self._reads_again:
            plan = replace(self.plan, generated=input_ids.shape[1] - self.prompt_width)
            return whole_sequence | {"reading_plan": plan, "attention_mask": self._without_padding(input_ids, mask)}
        if self.padded is not None and input_ids.shape[0] > 1:
            return {"attention_mask": ~self.padded[:, None]}
        return {"attention_mask": None}

    @property
    def _reads_again(self) -> bool:
        """Once every row's encoder is full, stepping gives what reading again would."""
        if not self.plan.iterative or self.cache.snapshot is None:
            return False
        return self.encoder_length is None or int(self.cache.snapshot.prefix.min()) < self.encoder_length

    def _without_padding(self, input_ids: Tensor, mask: Tensor | None) -> Tensor | None:
        """The mask under which stopped rows end where they stopped."""
        if self.padded is None:
            return mask
        if self.live_mask is None:
            whole = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask != 0
            self.live_mask = whole[:, :-1]
        self.live_mask = torch.cat([self.live_mask, ~self.padded[:, None]], dim=1)
        return self.live_mask


class WatchedCriteria(StoppingCriteriaList):
    """Stopping criteria that tell a call which rows have stopped."""

    def __init__(self, criteria: StoppingCriteriaList, call: GenerateCall) -> None:
        super().__init__(criteria)
        self.call = call

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        done = super().__call__(input_ids, scores, **kwargs)
        self.call.note_stops(done)
        return done


class NegativePromptModel:
    """Reads the negative prompt of `guidance_scale` in the same way as the prompt itself.

    transformers' guidance processor calls it in place of the model, with that prompt and then each new token.
    """

    def __init__(self, model: PreTrainedModel, plan: ReadingPlan) -> None:
        self.model = model
        self.cache = model.cache_class()
        self.plan = ReadingPlan(plan.repeats, plan.left_pad, plan.iterative, plan.chunk_size)
        self.ids: Tensor | None = None  # all that has been sent

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, **_: Any) -> Any:
        if self.ids is None:
            self.ids = input_ids
        elif self.plan.iterative:
            self.ids = torch.cat([self.ids, input_ids], dim=1)
            self.plan = replace(self.plan, generated=self.plan.generated + 1)
        else:
            return self.model(input_ids, cache=self.cache, return_dict=True)
        return self.model(self.ids, attention_mask, cache=self.cache, reading_plan=self.plan, return_dict=True)


@torch.no_grad()
def prefill(
    model: PreTrainedModel,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    cache: RecurrentCache | None = None,
    plan: ReadingPlan | None = None,
) -> tuple[RecurrentCache, Tensor]:
    """Reads prompts into a state.

    Args:
        model: one of our language models, or a PEFT model around one.
        input_ids: [batch, length].
        attention_mask: [batch, length], zero at padding.
        cache: a state to continue and advance, as in `generate`. By default a new one.
        plan: how to read. By default, as the model's generation config says.

    Returns:
        The state, and the float32 logits of the next token, [batch, vocabulary].
    """
    is_callers = cache is not None
    plan = plan or plan_reading(model)
    state: RecurrentCache = model.cache_class() if cache is None else cache
    backbone = model.get_decoder()
    mask = None if attention_mask is None else attention_mask.to(model.device)
    backbone.require_own_kind(state)
    with state.transaction(backbone, is_callers):
        ids = input_ids.to(model.device)
        output = model(input_ids=ids, attention_mask=mask, cache=state, reading_plan=plan, return_dict=True)
    return state, output.logits[:, -1].float()


# Our loop leaves to transformers' any call with another model argument, or with one of these options.
PLAIN_ARGUMENTS = {"cache", "attention_mask", "inputs_embeds", "logits_to_keep", "use_cache"}
FURTHER_OUTPUTS = ("output_scores", "output_logits", "output_hidden_states", "output_attentions")


class RealTokensOnly(LogitsProcessor):
    """Rules out the ids that only pad the vocabulary, and the mask token."""

    _may_be_skipped = True

    def __init__(self, unpadded_size: int | None, mask_token_id: int | None) -> None:
        self.unpadded_size = unpadded_size
        self.mask_token_id = mask_token_id

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.clone()
        if self.unpadded_size is not None:
            scores[..., self.unpadded_size :] = -torch.inf
        if self.mask_token_id is not None:
            scores[..., self.mask_token_id : self.mask_token_id + 1] = -torch.inf
        return scores


class RecurrentGenerationMixin(GenerationMixin):
    """For a language model whose `forward` takes a `reading_plan`."""

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        *args: Any,
        prompt_repeats: int | None = None,
        prefix_strategy: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """transformers' `generate`. It reads every token of the prompt, or refuses one that is too long.

        `prompt_repeats` and `prefix_strategy` can also be set in the generation config. They apply to a new prompt
        only: tokens that continue a cache are read once, causally.

        Args:
            inputs: the prompts' ids, [batch, length], padded on either side. Or pass `input_ids` or `inputs_embeds`.
            generation_config: as in transformers.
            logits_processor: as in transformers.
            *args: transformers' further arguments, from `stopping_criteria` on.
            prompt_repeats: how many times the prompt is read.
            prefix_strategy: how a JRT model fills its encoder. "none" takes the prompt as it is; "left_pad" pads it to
                `encoder_length`; "read_twice" reads it twice; "iterative" reads everything again for each new token.
            **kwargs: any of transformers' options, and these:
                `cache` or `past_key_values`, a state to continue and advance. The input is then the whole history, or
                the new tokens alone. If the call fails, the state stays as it was.
                `prefix_lengths`, for each row a shorter prefix than its prompt.
                `official_mask`, as in `forward`.
                `prefill_chunk_size`, the tokens read at once beyond the prefix: 256 on a CPU, otherwise 8,192.

        Returns:
            As in transformers: the caller's own prompt and the new tokens, whatever was repeated or padded inside.
        """
        given = either_cache(kwargs.pop("cache", None), kwargs.pop("past_key_values", None))
        cache = self.cache_class() if given is None else given
        self.base_model.require_own_kind(cache)

        own = {"prompt_repeats": prompt_repeats, "prefix_strategy": prefix_strategy}
        plan = kwargs.pop("reading_plan", None)  # `Reader`'s, which says that no input token is in the cache
        plan = plan or plan_for_options(self, kwargs | own | {"generation_config": generation_config})
        plan = replace(plan, iterative=plan.iterative and not cache.is_initialized)

        def option(name: str) -> Any:
            configs = generation_config, self.generation_config
            return first_given(kwargs.get(name), *(getattr(config, name, None) for config in configs))

        prompt = first_given(kwargs.get("inputs_embeds"), inputs, kwargs.get("input_ids"))
        plan, kwargs = with_prompt_arguments(plan, cache, prompt, kwargs)
        call = GenerateCall(plan, cache, given is not None, self.config.encoder_length)
        processors = self._with_real_tokens_only(logits_processor)
        with cache.transaction(self.base_model, call.is_callers, plan.is_draft), adaptive_threads(), call.running():
            output = super().generate(inputs, generation_config, processors, *args, **kwargs, cache=cache)
        withholds_cache = option("use_cache") is False and not (call.is_callers or plan.is_draft)
        if withholds_cache and hasattr(output, "cache"):
            output = type(output)(**{name: value for name, value in output.items() if name != "cache"})
        return output

    def _with_real_tokens_only(self, given: LogitsProcessorList | None) -> LogitsProcessorList:
        banned = self.config.unpadded_vocab_size, self.config.mask_token_id
        own = [] if banned == (None, None) else [RealTokensOnly(*banned)]
        return LogitsProcessorList([*own, *(given or ())])

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: str,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Completes the call from the loop's own copy of the config, and takes from it what the plan now does."""
        call = GenerateCall.current()
        assert call is not None, "transformers' `generate` was called around the model's own"
        require(
            not call.plan.iterative
            or (generation_mode != "assisted_generation" and model_kwargs.get("inputs_embeds") is None),
            "Iterative encoding reads the ids again for every token, so it takes neither drafts nor "
            "`inputs_embeds`; choose another `prefix_strategy`.",
        )
        call.plan = replace(call.plan, copies=max(generation_config.num_beams, generation_config.num_return_sequences))
        is_returned = generation_config.return_dict_in_generate and generation_config.use_cache is not False
        call.is_kept = bool(call.is_callers or is_returned)
        pads_rows = generation_mode in ("greedy_search", "sample") and generation_config.eos_token_id is not None
        call.watches_stops = call.is_kept and pads_rows

        # Only our own cache can hold the state, whatever `cache_implementation` asks for.
        generation_config.prefill_chunk_size = generation_config.cache_implementation = None
        generation_config.use_cache = True
        model_kwargs.pop("position_ids", None)
        if generation_config.is_assistant:
            call.cache.activate_past_recording()

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        """Greedy search and sampling, by our own loop where the options allow."""
        call = GenerateCall.current()
        config = generation_config
        pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        is_plain = (
            model_kwargs.keys() <= PLAIN_ARGUMENTS
            and not (synced_gpus or any(getattr(config, name) for name in FURTHER_OUTPUTS))
            and pads == (config.eos_token_id is not None)
        )
        if call is None or not (is_plain and self._may_take_own_loop(call, input_ids)):
            return super()._sample(
                input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **model_kwargs
            )
        logits = self._prefill(input_ids, config, model_kwargs).logits[:, -1].float()
        decoder = Decoder(self, call.cache, call.is_kept)
        chooser = Chooser(logits_processor, bool(config.do_sample))
        pad = int(config._pad_token_tensor) if pads else None
        ids = write_tokens(decoder, input_ids, logits, chooser, stopping_criteria, pad, streamer)
        return GenerateDecoderOnlyOutput(ids, cache=call.cache) if config.return_dict_in_generate else ids

    def _may_take_own_loop(self, call: GenerateCall, input_ids: Tensor) -> bool:
        own = RecurrentGenerationMixin.prepare_inputs_for_generation
        return (
            not (call.plan.iterative or call.plan.is_draft or call.cache.is_croppable)
            and getattr(self.prepare_inputs_for_generation, "__func__", None) is own  # PEFT replaces it for a prompt
            and self._calls_only_its_layers()
            and not is_watched(self.model)  # our loop drops the rows that have stopped
            and self.device.type == "cpu"
            and is_plain_inference()
            and runs_natively(input_ids)
        )

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        processors = super()._get_logits_processor(*args, **kwargs)
        call = GenerateCall.current()
        for processor in processors:
            is_guidance = isinstance(processor, UnbatchedClassifierFreeGuidanceLogitsProcessor)
            if is_guidance and call is not None and processor.model is self:
                processor.model = NegativePromptModel(self, call.plan)
                processor.unconditional_context["use_cache"] = True
        return processors

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
        criteria = super()._get_stopping_criteria(*args, **kwargs)
        call = GenerateCall.current()
        return WatchedCriteria(criteria, call) if call is not None and call.watches_stops else criteria

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """The arguments of one step's `forward` call. `generate` calls this.

        Args:
            input_ids: the whole sequence so far.
            inputs_embeds: the prompt, if it was given as embeddings.
            **kwargs: the cache, the mask and the other model arguments, as in transformers.
        """
        call = GenerateCall.current()
        sync_torch_threads()
        if call is not None and call.cache is kwargs.get("cache"):
            kwargs |= call.step_arguments(input_ids, kwargs.get("attention_mask"))
        return super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)
