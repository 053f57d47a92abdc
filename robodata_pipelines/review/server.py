"""The server and its routes. A request names a dataset by its key and an episode by its id, and never a path."""

import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from typing import Annotated, Any, Literal

import anyio.to_thread
import uvicorn
from pydantic import AfterValidator, BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.datastructures import URL, Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.lab.ports import address, listen
from robodata_pipelines.review import episode_view
from robodata_pipelines.review.session import Query, ReviewSession, SessionCache

_HEADERS = {
    # Plotly sets styles from its script.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
PAGE_ROWS, _MOST_BYTES, _DECODERS = 50, 32 << 20, 3
OneLine = Annotated[str, Field(max_length=2000), AfterValidator(lambda text: " ".join(text.split()))]


@dataclass
class OriginCheck:
    """The page has no login, so other web sites must not reach it through a browser. The server listens on `host`."""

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


class DecisionEdit(BaseModel):
    """The fields of a decision. One that is left out stays as it is, and an empty one is cleared."""

    decision: Literal["keep", "drop", ""] | None = None
    reason: OneLine | None = None
    task: OneLine | None = None


class DecisionRequest(BaseModel):
    """Changes by episode; or one `change` for the `count` episodes that `query` shows."""

    changes: dict[str, DecisionEdit] = {}
    query: Query | None = None
    change: DecisionEdit = DecisionEdit()
    count: int = 0
    only_if: DecisionEdit = DecisionEdit()
    """For an undo: it leaves alone each episode whose decision is no longer this."""


class PageQuery(Query):
    """A part of the table: from `offset`, or the one that holds `source`."""

    offset: int = Field(default=0, ge=0)
    source: str = ""


class _Routes:
    """Work that blocks runs in threads. Few of them decode, since each keeps its videos open."""

    def __init__(self, sessions: SessionCache) -> None:
        self._sessions, self._decoders = sessions, anyio.CapacityLimiter(_DECODERS)

    def datasets(self, request: Request) -> Response:
        with storage_faults():
            return JSONResponse(list(self._sessions.targets()))

    def episodes(self, request: Request) -> Response:
        page = PageQuery.model_validate(dict(request.query_params))
        with self._sessions.open(request.query_params.get("dataset", "")) as session:
            session.refresh()
            rows = page.of(session.rows.values())
            place = page.offset
            if page.source:
                place = next((number for number, row in enumerate(rows) if row.source == page.source), place)
            offset = max(0, min(place, len(rows) - 1)) // PAGE_ROWS * PAGE_ROWS
            shown = [row.to_json() for row in rows[offset : offset + PAGE_ROWS]]
            paging = {"total": len(rows), "offset": offset, "page_rows": PAGE_ROWS, "rows": shown}
            return JSONResponse(session.summary() | paging)

    async def decide(self, request: Request) -> Response:
        size = request.headers.get("content-length", "")
        if request.headers.get("content-type") != "application/json" or not size.isdecimal() or int(size) > _MOST_BYTES:
            raise RobodataError(f"Send JSON of at most {_MOST_BYTES >> 20} MB.")
        key, asked = request.query_params.get("dataset", ""), DecisionRequest.model_validate_json(await request.body())
        return JSONResponse(await anyio.to_thread.run_sync(self._decide, key, asked))

    def _decide(self, key: str, asked: DecisionRequest) -> dict[str, Any]:
        with self._sessions.open(key) as session:
            session.refresh()
            changes = asked.changes
            if asked.query:
                changes = {row.id: asked.change for row in asked.query.of(session.rows.values())}
                if len(changes) != asked.count:
                    raise RobodataError(
                        f"The filter now shows {len(changes):,} episodes, so nothing was saved. Look again."
                    )
            expected = asked.only_if.model_dump(exclude_none=True).items()
            edits = {
                key: change.model_dump(exclude_none=True)
                for key, change in changes.items()
                if all(getattr(session.row(key).decided, name) == value for name, value in expected)
            }
            return {"undo": session.decide(edits), "left": len(changes) - len(edits)}

    def _episode_route(self, name: str, kind: str, make: Callable[[ReviewSession, int, Any], Any]) -> Route:
        def answer(query: Any) -> Response:
            with self._sessions.open(query.get("dataset", "")) as session:
                index = session.row(query.get("id", "")).index
            if index is None:
                raise RobodataError(
                    "The dataset no longer has this episode. To get it back, choose Keep and build again."
                )
            with storage_faults():
                content = make(session, index, query)
                # Paths stay the same from one version to the next, so this may have been read from another.
                if not query.get("version") == session.version == session.target.version():
                    raise RobodataError("The dataset has been built again. The page follows in a moment.")
            if isinstance(content, bytes):
                return Response(content, media_type=kind, headers={"Cache-Control": "private, max-age=3600"})
            return JSONResponse(content)

        async def endpoint(request: Request) -> Response:
            return await anyio.to_thread.run_sync(answer, request.query_params, limiter=self._decoders)

        return Route(f"/api/{name}", endpoint)

    def all(self) -> list[Route]:
        def strip(session: ReviewSession, index: int, query: Any) -> bytes:
            camera, number = query.get("camera", ""), query.get("number", "")
            return episode_view.strip(session, index, camera, int(number[:9]) if number.isdecimal() else -1)

        return [
            Route("/api/datasets", self.datasets),
            Route("/api/episodes", self.episodes),
            Route("/api/decide", self.decide, methods=["POST"]),
            self._episode_route("episode", "", lambda session, *_: episode_view.description(session)),
            self._episode_route("numbers", "application/octet-stream", lambda *args: episode_view.numbers(*args[:2])),
            self._episode_route("thumbnail", "image/jpeg", lambda *args: episode_view.thumbnail(*args[:2])),
            self._episode_route("strip", "image/jpeg", strip),
        ]


def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return JSONResponse({"error": f"{next(reversed(fault['loc']), 'The request')}: {fault['msg']}."}, 400)
    return JSONResponse({"error": str(error)}, 409)


def serve(
    sessions: SessionCache, host: str, port: int | None, announce: Callable[[str], None], parent: int | None
) -> None:
    """Runs until it is stopped. With a `parent`, it ends when that process does."""
    plotly = str(resources.files("plotly") / "package_data" / "plotly.min.js")
    routes = [
        *_Routes(sessions).all(),
        Route("/plotly.js", lambda _: FileResponse(plotly, headers={"Cache-Control": "max-age=86400"})),
        Mount("/", StaticFiles(packages=[(__package__, "page")], html=True)),
    ]
    handlers: dict[Any, Any] = {RobodataError: _refusal, ValidationError: _refusal}
    app = Starlette(routes=routes, middleware=[Middleware(OriginCheck, host=host)], exception_handlers=handlers)
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        server.should_exit = True

    with listen(host, port, "--port", usual=3001) as listener, suppress(KeyboardInterrupt):
        announce(address(host, listener.getsockname()[1]))
        if parent:
            threading.Thread(target=watch, daemon=True).start()
        server.run([listener])
