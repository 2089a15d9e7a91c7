"""The engine: one thread that owns the model, takes requests in turn, and decodes their answers together."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from read_twice.server.job import Channel, ClientLeft, Job, Refusal, failing_alone
from read_twice.server.service import Pause, Service
from read_twice.server.settings import MAX_BATCH, MAX_WAITING, ServerSettings, say

PATIENCE = 1.0  # seconds for which one request has the model to itself, before it lets others in at each pause
MAX_PAUSED = 4  # requests that may be paused inside one another
STOPPING = "The server is stopping."

Task = Callable[[Service, Pause], Any]  # other work than an answer. It returns the reply.


class Waiting(NamedTuple):
    work: Job | Task
    channel: Channel


class Engine:
    """It loads the model at once, so that a bad start fails before the server listens."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self._service = Service(settings)
        for notice in self._service.notices():
            say(notice)
        self._is_stopping = False
        self._paused = 0
        self._waiting: deque[Waiting] = deque()
        self._channels: list[Channel] = []  # of all that has not finished
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Waiting]) -> None:
        """All of them or none. Any thread may call this, and `stop`."""
        with self._changed:
            if self._is_stopping:
                raise Refusal(503, STOPPING)
            if sum(not each.channel.is_closed for each in self._waiting) + len(requests) > MAX_WAITING:
                raise Refusal(429, f"{MAX_WAITING} requests may wait, and the queue is full. Try again shortly.")
            self._waiting.extend(requests)
            self._channels = [*(own for own in self._channels if not own.is_closed), *(r.channel for r in requests)]
            self._changed.notify()

    def stop(self, timeout: float = 0.0) -> None:
        """Every request that is not finished gets a 503."""
        with self._changed:
            self._is_stopping = True
            for channel in self._channels:
                channel.finish(Refusal(503, STOPPING))
            self._changed.notify()
        self._thread.join(timeout)

    @torch.no_grad()
    def _run(self) -> None:
        while not self._is_stopping:
            self._take_a_turn()
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_stopping or self._decoding)
        self._step()  # which closes the batch

    @property
    def _decoding(self) -> int:
        return len(self._service.batch.rows) if self._service.batch is not None else 0

    def _take_a_turn(self) -> None:
        """Begins the requests that are waiting, as far as there is room, and then writes one token of each answer."""
        for _ in range(len(self._waiting)):
            with self._changed:
                if not self._waiting or not self._has_room:
                    break
                work, channel = self._waiting.popleft()
            if not channel.is_closed:
                with failing_alone(channel, work if isinstance(work, Job) else None):
                    self._begin(work, channel)
        self._step()

    @property
    def _has_room(self) -> bool:
        return self._decoding < MAX_BATCH and self._paused < MAX_PAUSED

    def _begin(self, work: Job | Task, channel: Channel) -> None:
        began = time.monotonic()

        def pause() -> None:
            if not channel.is_closed and time.monotonic() - began > PATIENCE:
                self._paused += 1
                try:
                    self._take_a_turn()
                finally:
                    self._paused -= 1
            if channel.is_closed:
                raise ClientLeft

        if isinstance(work, Job):
            self._service.start(work, channel, pause)
        else:
            channel.finish(work(self._service, pause))

    def _step(self) -> None:
        if (batch := self._service.batch) is None:
            return

        def fail_all(error: Exception) -> None:
            for row in batch.rows:
                row.answer.channel.finish(error)

        with failing_alone(Channel(fail_all)):
            batch.step()
        if not batch.rows:
            batch.clear()
