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
from itertools import chain
from typing import Any

import anyio.to_thread
import uvicorn
from pydantic import Field, ValidationError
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
from robodata_pipelines.review.episode_view import ShownEpisode
from robodata_pipelines.review.proposals import propose
from robodata_pipelines.review.recorded import NoRecordingError
from robodata_pipelines.review.saving import ConflictError, DecisionRequest, save
from robodata_pipelines.review.session import OutdatedError, ReviewSession, SessionCache
from robodata_pipelines.review.table import SHOWN, Query, Row, digest_of

_HEADERS = {
    # Plotly sets styles from its script.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
PAGE_ROWS, _MOST_BYTES, _DECODERS, _MOST_ANSWERS = 50, 32 << 20, 3, 20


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


class PageQuery(Query):
    """A part of the table: the one that holds the episode `id`, or else `source`, or else that from `offset`."""

    offset: int = Field(default=0, ge=0)
    id: str = ""
    source: str = ""

    def place_in(self, rows: list[Row]) -> int:
        by_id = (number for number, row in enumerate(rows) if row.id == self.id)
        by_source = (number for number, row in enumerate(rows) if row.source == self.source)
        return next(chain(by_id, by_source), min(self.offset, max(0, len(rows) - 1)))


class _Routes:
    """Work that blocks runs in threads. Few of them decode, since each keeps its videos open."""

    def __init__(self, sessions: SessionCache) -> None:
        self._sessions, self._answers = sessions, dict[str, dict[str, Any]]()
        # To list recordings can take long, and must not hold up the dataset's own episodes.
        self._decoders, self._recordings = anyio.CapacityLimiter(_DECODERS), anyio.CapacityLimiter(1)

    def datasets(self, request: Request) -> Response:
        with storage_faults():
            return JSONResponse(list(self._sessions.targets()))

    def episodes(self, request: Request) -> Response:
        page = PageQuery.model_validate(dict(request.query_params))
        with self._sessions.open(request.query_params.get("dataset", "")) as session:
            session.refresh()
            session.measure(session.rows.values() if page.sort == "smoothness" else ())
            rows = page.of(session.rows.values())
            offset = page.place_in(rows) // PAGE_ROWS * PAGE_ROWS
            end = offset + PAGE_ROWS
            paging = {"total": len(rows), "digest": digest_of(rows), "offset": offset, "page_rows": PAGE_ROWS}
            neighbours = {
                "before": rows[offset - 1].id if offset else "",
                "after": rows[end].id if end < len(rows) else "",
            }
            session.measure(rows[offset:end])
            shown = [row.to_json() for row in rows[offset:end]]
            return JSONResponse(session.summary() | paging | neighbours | {"rows": shown})

    def unlabelled(self, request: Request) -> Response:
        """The ids of all that the filters show and that may get a proposal."""
        query = Query.model_validate(dict(request.query_params))
        with self._sessions.open(request.query_params.get("dataset", "")) as session:
            session.refresh()
            rows = query.of(session.rows.values())
            return JSONResponse([row.id for row in rows if SHOWN["unlabelled"](row) and row.decided.decision != "drop"])

    async def decide(self, request: Request) -> Response:
        size = request.headers.get("content-length", "")
        if request.headers.get("content-type") != "application/json" or not size.isdecimal() or int(size) > _MOST_BYTES:
            raise RobodataError(f"Send JSON of at most {_MOST_BYTES >> 20} MB.")
        key, asked = request.query_params.get("dataset", ""), DecisionRequest.model_validate_json(await request.body())
        return JSONResponse(await anyio.to_thread.run_sync(self._decide, key, asked))

    def _decide(self, key: str, asked: DecisionRequest) -> dict[str, Any]:
        with self._sessions.open(key) as session:
            if not asked.token:
                return save(session, asked)
            answer = self._answers.get(asked.token) or save(session, asked)
            self._answers = dict([*self._answers.items()][-_MOST_ANSWERS:]) | {asked.token: answer}
            return answer

    def _episode_route(self, name: str, kind: str, make: Callable[[ShownEpisode, Any], Any]) -> Route:
        def opened(session: ReviewSession, row: Row, query: Any) -> Any:
            with episode_view.open_episode(session, row) as episode:
                return make(episode, query)

        return self._row_route(name, kind, opened, lambda _, row: row.is_from_source)

    def _row_route(
        self,
        name: str,
        kind: str,
        make: Callable[[ReviewSession, Row, Any], Any],
        reads_source: Callable[[ReviewSession, Row], bool],
    ) -> Route:
        def find(query: Any) -> tuple[ReviewSession, Row]:
            with self._sessions.open(query.get("dataset", "")) as session:
                return session, session.row(query.get("id", ""))

        def answer(session: ReviewSession, row: Row, query: Any) -> Response:
            with storage_faults():
                content = make(session, row, query)
                # Paths stay the same from one version to the next, so this may have been read from another.
                if not query.get("version", session.version) == session.version == session.target.version():
                    raise RobodataError("The dataset has been built again. The page follows in a moment.")
            if isinstance(content, bytes):
                # A recording can change while the dataset's version stays.
                headers = {"Cache-Control": "no-store" if reads_source(session, row) else "private, max-age=3600"}
                return Response(content, media_type=kind, headers=headers)
            return JSONResponse(content)

        async def endpoint(request: Request) -> Response:
            session, row = await anyio.to_thread.run_sync(find, request.query_params, limiter=self._decoders)
            limiter = self._recordings if reads_source(session, row) else self._decoders
            return await anyio.to_thread.run_sync(answer, session, row, request.query_params, limiter=limiter)

        return Route(f"/api/{name}", endpoint)

    def all(self) -> list[Route]:
        def strip(episode: ShownEpisode, query: Any) -> bytes:
            camera, number = query.get("camera", ""), query.get("number", "")
            return episode_view.strip(episode, camera, int(number[:9]) if number.isdecimal() else -1)

        def subtasks(session: ReviewSession, row: Row, _: Any) -> list[dict[str, Any]]:
            return [subtask._asdict() for subtask in episode_view.own_subtasks(session, row)]

        def proposal(session: ReviewSession, row: Row, query: Any) -> dict[str, Any]:
            with self._sessions.open(query.get("dataset", "")):
                session.refresh()
            return propose(session, row, "only_new" in query)

        def thumbnail(session: ReviewSession, row: Row, _: Any) -> bytes:
            return episode_view.thumbnail(session, row)

        return [
            Route("/api/datasets", self.datasets),
            Route("/api/episodes", self.episodes),
            Route("/api/unlabelled", self.unlabelled),
            Route("/api/decide", self.decide, methods=["POST"]),
            self._episode_route("episode", "", lambda episode, _: episode_view.description(episode)),
            self._episode_route(
                "numbers", "application/octet-stream", lambda episode, _: episode_view.numbers(episode)
            ),
            self._row_route("thumbnail", "image/jpeg", thumbnail, lambda *_: False),
            self._row_route("subtasks", "", subtasks, ReviewSession.may_have_subtasks),
            self._row_route("proposal", "", proposal, lambda *_: True),
            self._episode_route("strip", "image/jpeg", strip),
        ]


def _refusal(request: Request, error: Exception) -> Response:
    """`is_final` tells the page not to ask again. `is_conflict` lets the user overrule another's decision."""
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        text = f"{next(reversed(fault['loc']), 'The request')}: {fault['msg']}."
        return JSONResponse({"error": text, "is_final": True}, 400)
    is_final, is_conflict = isinstance(error, OutdatedError | NoRecordingError), isinstance(error, ConflictError)
    return JSONResponse({"error": str(error), "is_final": is_final, "is_conflict": is_conflict}, 409)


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
