"""Who may call the server, and with how large a body."""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from thor_trt.errors import amount
from thor_trt.server.errors import refusal
from thor_trt.server.metrics import Metrics


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        origins: Collection[str],
        max_body_bytes: int,
        metrics: Metrics,
    ) -> None:
        self._app, self._api_key, self._origins = app, api_key, origins
        self._max_body_bytes, self._metrics = max_body_bytes, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if refused := self._check(scope["path"], headers):
            return await self._metrics.counted(refused)(scope, receive, send)
        body, more = bytearray(), True
        while more:  # A chunked body declares no length.
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > self._max_body_bytes:
                return await self._metrics.counted(self._too_large())(scope, receive, send)
        unread = [{"type": "http.request", "body": bytes(body)}]
        del body

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _check(self, path: str, headers: Headers) -> Response | None:
        if "origin" in headers and headers["origin"] not in self._origins:
            return refusal(
                403, "a web page may not call this server, unless --allow-origin names it."
            )
        if path == "/health":  # For a proxy or a supervisor, which has no key.
            pass
        elif self._api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if not (matches and scheme.lower() == "bearer"):
                message = "give this server's API key, in the header Authorization: Bearer KEY."
                return refusal(401, message, "invalid_api_key")
        # A page can point its own name at this machine, and is then of the same origin.
        elif not is_loopback(re.sub(r":\d+$", "", headers.get("host", "localhost")).strip("[]")):
            return refusal(403, "call this server as localhost, or start it with an API key.")
        if int(headers.get("content-length", 0)) > self._max_body_bytes:
            return self._too_large()
        return None

    def _too_large(self) -> Response:
        return refusal(413, f"the body is over {amount(self._max_body_bytes)}. Shorten it.")
