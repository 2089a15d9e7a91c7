"""Keeps a request's failure to that request."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from read_twice.server.job import Channel, ClientLeft, Job, Refusal
from read_twice.server.settings import say

PLAIN_OPTIONS = {"max_new_tokens", "do_sample", "temperature", "top_p"}  # which were checked in full


@contextmanager
def failing_alone(channel: Channel, job: Job | None = None) -> Iterator[None]:
    """Sends any error to the client. transformers checks few of its options, so those are the first suspects."""
    try:
        yield
    except ClientLeft:
        pass
    except (ValueError, Refusal) as error:
        channel.finish(error)
    except Exception as error:
        if job is not None and (unchecked := sorted(job.options.keys() - PLAIN_OPTIONS)):
            channel.finish(ValueError(f"`generate` failed ({error}). Check `{'`, `'.join(unchecked)}`."))
        else:
            say(traceback.format_exc())
            channel.finish(Refusal(500, f"The model failed ({type(error).__name__}). The server's log has the cause."))
