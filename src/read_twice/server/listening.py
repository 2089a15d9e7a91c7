"""Runs the application until a signal ends it."""

import ipaddress
import socket
import threading
import warnings
from types import FrameType

import uvicorn

from read_twice.server.app import build_app
from read_twice.server.engine import Engine
from read_twice.server.settings import ServerSettings, say

GRACE = 3  # seconds for replies to be sent, and then for the engine to pause


class Server(uvicorn.Server):
    """uvicorn would wait for every answer to be finished."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(uvicorn.Config(build_app(engine), ws="none", timeout_graceful_shutdown=GRACE))
        self.engine = engine

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        threading.Thread(target=self.engine.stop).start()  # the signal may have come while this thread held its lock
        super().handle_exit(sig, frame)


def serve(settings: ServerSettings, host: str, port: int) -> None:
    """The port is taken before the model is loaded, and accepts connections only afterwards."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"{host}:{port} cannot be listened on ({error}). Choose another --host or --port.") from None
    with listener:
        warn_if_open(str(address[0]), settings.api_key)
        engine = Engine(settings)
        say(f"Listening on http://{host}:{port}/v1")
        try:
            Server(engine).run([listener])
        finally:
            engine.stop(GRACE)


def warn_if_open(address: str, api_key: str | None) -> None:
    if api_key is None and not ipaddress.ip_address(address.partition("%")[0]).is_loopback:
        warnings.warn(
            f"Anyone who can reach {address} can use this server and its documents. Add --api-key.", stacklevel=2
        )
