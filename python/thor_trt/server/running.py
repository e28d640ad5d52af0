"""The listening socket, and the server's life until a signal or a fault ends it."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from thor_trt.chat.language_model import LanguageModel
from thor_trt.errors import Error
from thor_trt.server.guard import is_loopback

# While another thread computes, the scheduler waits this long for the GIL, several times a step.
# Python's default is 5 ms, which is a whole step.
_SWITCH_SECONDS = 0.0002
_SECONDS_AFTER_FAULT = 2  # To tell the clients.
_IDLE_SECONDS = 75  # Longer than clients and proxies keep a connection, so that they close first.


def listen(host: str, port: int, *, has_key: bool) -> socket.socket:
    if not (has_key or is_loopback(host)):
        raise Error(
            f"other machines could reach --host {host!r}, so it needs an API key. Set "
            "THOR_TRT_API_KEY, or give --api-key."
        )
    if not 0 <= port < 2**16:
        raise Error(f"--port is {port}; give 1 to 65535, or 0 for any that is free.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise Error(f"cannot listen: {error.strerror}. Give another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """When it is told to stop, running answers have `grace_seconds` to end."""

    def __init__(self, app: ASGIApp, model: LanguageModel, grace_seconds: int) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        super().__init__(config)
        self._model, self._grace_seconds = model, grace_seconds

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        before = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            super().run(sockets)
        finally:
            sys.setswitchinterval(before)

    async def on_tick(self, counter: int) -> bool:
        if self._model.state == "failed":
            self.should_exit, self._grace_seconds = True, _SECONDS_AFTER_FAULT
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal does not wait. uvicorn's own would raise the first again at the end."""
        if self.should_exit:
            self._grace_seconds = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hangs up on those who are left, whose answers then end as if they had gone.

        uvicorn's own ways log a traceback for each, and from Python 3.12 on, its forced exit
        still waits for every connection.
        """
        start, ending = time.monotonic(), asyncio.ensure_future(super().shutdown(sockets))
        while not ending.done():
            await asyncio.wait([ending], timeout=0.1)
            if time.monotonic() - start >= self._grace_seconds:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        await ending


@contextlib.contextmanager
def in_thread(app: ASGIApp, model: LanguageModel) -> Iterator[tuple[str, threading.Thread]]:
    """Serves on a free port of loopback, and gives its address and its thread."""
    server = Server(app, model, _SECONDS_AFTER_FAULT)
    with listen("127.0.0.1", 0, has_key=False) as listener:
        url = address(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise Error("the server did not start.")
                time.sleep(0.01)
            yield url, thread
        finally:
            server.should_exit = True
            thread.join()
