"""Keeps other web sites out. The page has no login, so a browser must not be able to reach it on their behalf."""

import ipaddress
import socket
from dataclasses import dataclass

from starlette.datastructures import URL, Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    # Plotly sets styles from its script.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-StorageOptions": "nosniff",
}


@dataclass
class OriginCheck:
    """`host` is the address that the server listens on."""

    app: ASGIApp
    host: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
                MutableHeaders(scope=message).setdefault("Cache-Control", "no-cache")
            await send(message)

        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not self._is_own(host):
            text = f"This server does not answer to that host name. Open it as {self.host}, or give the name to --host."
        elif headers.get("origin", f"http://{host}").partition("://")[2] != host:
            text = "Only the review page itself may send this request."
        else:
            return await self.app(scope, receive, with_headers)
        return await PlainTextResponse(text, 403)(scope, receive, with_headers)

    def _is_own(self, header: str) -> bool:
        """A foreign name can be made to point here, but a bare address cannot."""
        try:
            name = URL(f"//{header}").hostname or ""
            if name in ("localhost", self.host.lower()):
                return True
            is_open = self.host not in ("127.0.0.1", "localhost", "::1")
            if is_open and name in (socket.gethostname().lower(), f"{socket.gethostname().lower()}.local"):
                return True
            return ipaddress.ip_address(name).is_loopback or is_open
        except ValueError:
            return False
