"""`generate` for recurrent models: transformers' loops or ours, around a prompt that reading.py reads."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessor, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput, UnbatchedClassifierFreeGuidanceLogitsProcessor

from read_twice.generation.call import GenerateCall, NegativePromptModel, WatchedCriteria
from read_twice.generation.choosing import Chooser
from read_twice.generation.crowding import adaptive_threads, sync_torch_threads
from read_twice.generation.decoder import Decoder
from read_twice.generation.loop import write_tokens
from read_twice.generation.plan import first_given, plan_for_options, with_prompt_arguments
from read_twice.kernels.layer_ops.op import is_plain_inference, runs_natively
from read_twice.state.cache import either_cache
from read_twice.support.checks import require

# Our loop leaves to transformers' any call with another model argument, or with one of these options.
PLAIN_ARGUMENTS = {"cache", "attention_mask", "inputs_embeds", "logits_to_keep", "use_cache"}
FURTHER_OUTPUTS = ("output_scores", "output_logits", "output_hidden_states", "output_attentions")


class RealTokensOnly(LogitsProcessor):
    """Rules out the ids that only pad the vocabulary, and the mask token."""

    _may_be_skipped = True

    def __init__(self, unpadded_size: int | None, mask_token_id: int | None) -> None:
        self.unpadded_size, self.mask_token_id = unpadded_size, mask_token_id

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
        call, config = GenerateCall.current(), generation_config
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
        decoder, chooser = Decoder(self, call.cache, call.is_kept), Chooser(logits_processor, bool(config.do_sample))
        pad = int(config._pad_token_tensor) if pads else None
        ids = write_tokens(decoder, input_ids, logits, chooser, stopping_criteria, pad, streamer)
        return GenerateDecoderOnlyOutput(ids, cache=call.cache) if config.return_dict_in_generate else ids

    def _may_take_own_loop(self, call: GenerateCall, input_ids: Tensor) -> bool:
        own = RecurrentGenerationMixin.prepare_inputs_for_generation
        return (
            not (call.plan.iterative or call.plan.is_draft or call.cache.is_croppable)
            and getattr(self.prepare_inputs_for_generation, "__func__", None) is own  # PEFT replaces it for a prompt
            and self._calls_only_its_layers()
            and self.device.type == "cpu"
            and is_plain_inference()
            and runs_natively(input_ids)
        )

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        processors, call = super()._get_logits_processor(*args, **kwargs), GenerateCall.current()
        for processor in processors:
            is_guidance = isinstance(processor, UnbatchedClassifierFreeGuidanceLogitsProcessor)
            if is_guidance and call is not None and processor.model is self:
                processor.model = NegativePromptModel(self, call.plan)
                processor.unconditional_context["use_cache"] = True
        return processors

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
        criteria, call = super()._get_stopping_criteria(*args, **kwargs), GenerateCall.current()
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
