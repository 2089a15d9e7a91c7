"""Every place where we reach into transformers' server. tests/test_private_hooks.py watches them.

Release 5.17 runs the model on a thread, and later ones in a process of its own. Both load it through
`load_model_and_processor`, and make the application with `build_server`.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.cli.serving import model_manager, server, utils

from read_twice.modeling_gated_ssm.model import GatedSSMForCausalLM
from read_twice.modeling_jrt.model import JRTForCausalLM
from read_twice.server.endpoints import (
    ChatCompletions,
    Completions,
    Decisions,
    NoAudio,
    Responses,
    accept_tokenized,
    response_template,
)
from read_twice.server.engine import Engine
from read_twice.server.prompts import Prompter
from read_twice.server.settings import ServerSettings, StartError, say
from read_twice.support.checks import require


@functools.cache
def install() -> None:
    for model_class in (JRTForCausalLM, GatedSSMForCausalLM):
        setattr(model_manager.transformers, model_class.__name__, model_class)
    loader = getattr(model_manager, "ModelLoader", model_manager.ModelManager)
    loader.load_model_and_processor = _with_engine(loader.load_model_and_processor)
    server.build_server = functools.partial(_build_server, server.build_server)
    known_template = utils.get_response_template
    utils.get_response_template = lambda *args: response_template.get() or known_template(*args)
    model_manager.logger.addFilter(_is_no_start_error)


def _is_no_start_error(record: logging.LogRecord) -> bool:
    """The command reports one in a line, so it needs no traceback from the model's process."""
    return not (record.exc_info and isinstance(record.exc_info[1], StartError))


def _is_left_alone(processor: Any, settings: ServerSettings) -> bool:
    return settings.is_batched or not isinstance(processor, PreTrainedTokenizerBase)


def _with_engine(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)  # it is pickled by name
    def load_with_engine(*args: Any, **options: Any) -> Any:
        model, processor = load(*args, **options)  # release 5.17 asks again for every request
        if not isinstance(model.generate, Engine) and not _is_left_alone(processor, ServerSettings.current()):
            try:
                model.generate = Engine(model, processor, ServerSettings.current())
            except (OSError, ValueError) as error:
                raise StartError(str(error)) from None
            accept_tokenized(processor)
            for notice in model.generate.notices():
                say(notice)
        return model, processor

    return load_with_engine


def _processor_of(manager: Any) -> Any:
    if hasattr(manager, "get_engine"):
        return manager.get_engine(None).processor
    return next(iter(manager.loaded_models.values())).processor


def _build_server(build: Callable[..., Any], manager: Any, chat_handler: Any, **parts: Any) -> Any:
    settings, processor = ServerSettings.current(), _processor_of(manager)
    if _is_left_alone(processor, settings):
        reason = "--continuous-batching" if settings.is_batched else "a model that reads more than text"
        require(
            not (settings.documents or settings.chat_template or settings.slots or settings.embedder),
            f"Drop --state, --chat-template, --slots and --embedder for {reason}.",
        )
        say(f"With {reason}, this is transformers' server as it is: it ignores some fields, and counts no reuse.")
        return build(manager, chat_handler, **parts)

    prompter = Prompter(processor, settings, chat_handler.chat_template_kwargs)
    accept_tokenized(processor)
    kinds = {"completion_handler": Completions, "response_handler": Responses, "systemone_handler": Decisions}
    parts |= {name: kind(parts[name], prompter, settings) for name, kind in kinds.items() if name in parts}
    parts["transcription_handler"] = NoAudio()
    app = build(manager, ChatCompletions(chat_handler, prompter, settings), **parts)

    names = [settings.model, *settings.documents]
    listed = [{"id": name, "object": "model", "created": 0, "owned_by": "local"} for name in names]
    app.router.routes[:] = [route for route in app.router.routes if getattr(route, "path", None) != "/v1/models"]
    app.add_api_route("/v1/models", lambda: {"object": "list", "data": listed}, methods=["GET", "OPTIONS"])
    return app
