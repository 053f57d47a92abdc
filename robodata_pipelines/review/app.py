"""The server's routes. A request names a dataset by its key and an episode by its id, and never a path."""

from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Annotated, Any, Literal

import anyio.to_thread
from pydantic import AfterValidator, BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.review import viewing
from robodata_pipelines.review.board import Board
from robodata_pipelines.review.guard import Guard
from robodata_pipelines.review.rows import Query
from robodata_pipelines.review.shelf import Shelf

PAGE_ROWS, _MOST_BYTES, _DECODERS = 50, 32 << 20, 3
OneLine = Annotated[str, Field(max_length=2000), AfterValidator(lambda text: " ".join(text.split()))]


class Change(BaseModel):
    """The fields of a decision. One that is left out stays as it is, and an empty one is cleared."""

    decision: Literal["keep", "drop", ""] | None = None
    reason: OneLine | None = None
    task: OneLine | None = None


class Order(BaseModel):
    """Changes by episode; or one `change` for the `count` episodes that `query` shows."""

    changes: dict[str, Change] = {}
    query: Query | None = None
    change: Change = Change()
    count: int = 0
    only_if: Change = Change()
    """For an undo: it leaves alone each episode whose decision is no longer this."""


class Page(Query):
    """A part of the table: from `offset`, or the one that holds `source`."""

    offset: int = Field(default=0, ge=0)
    source: str = ""


class _Routes:
    """Work that blocks runs in threads. Few of them decode, since each keeps its videos open."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf, self._decoders = shelf, anyio.CapacityLimiter(_DECODERS)

    def datasets(self, request: Request) -> Response:
        with storage_faults():
            return JSONResponse(list(self._shelf.subjects()))

    def episodes(self, request: Request) -> Response:
        page = Page.model_validate(dict(request.query_params))
        with self._shelf.open(request.query_params.get("dataset", "")) as board:
            board.refresh()
            rows = page.of(board.rows.values())
            place = (
                next((n for n, row in enumerate(rows) if row.source == page.source), page.offset)
                if page.source
                else page.offset
            )
            offset = max(0, min(place, len(rows) - 1)) // PAGE_ROWS * PAGE_ROWS
            shown = [row.to_json() for row in rows[offset : offset + PAGE_ROWS]]
            return JSONResponse(
                board.summary() | {"total": len(rows), "offset": offset, "page_rows": PAGE_ROWS, "rows": shown}
            )

    async def decide(self, request: Request) -> Response:
        size = request.headers.get("content-length", "")
        if request.headers.get("content-type") != "application/json" or not size.isdecimal() or int(size) > _MOST_BYTES:
            raise RobodataError(f"Send JSON of at most {_MOST_BYTES >> 20} MB.")
        order = Order.model_validate_json(await request.body())
        return JSONResponse(
            await anyio.to_thread.run_sync(self._decide, request.query_params.get("dataset", ""), order)
        )

    def _decide(self, key: str, order: Order) -> dict[str, Any]:
        with self._shelf.open(key) as board:
            board.refresh()
            changes = order.changes
            if order.query:
                changes = {row.id: order.change for row in order.query.of(board.rows.values())}
                if len(changes) != order.count:
                    raise RobodataError(
                        f"The filter now shows {len(changes):,} episodes, so nothing was saved. Look again."
                    )
            expected = order.only_if.model_dump(exclude_none=True).items()
            wishes = {
                key: change.model_dump(exclude_none=True)
                for key, change in changes.items()
                if all(getattr(board.row(key).decided, name) == value for name, value in expected)
            }
            return {"undo": board.decide(wishes), "left": len(changes) - len(wishes)}

    def _about_episode(
        self, kind: str, make: Callable[[Board, int, Any], Any]
    ) -> Callable[[Request], Awaitable[Response]]:
        def answer(given: Any) -> Response:
            with self._shelf.open(given.get("dataset", "")) as board:
                index = board.row(given.get("id", "")).index
            if index is None:
                raise RobodataError(
                    "The dataset no longer has this episode. To get it back, choose Keep and build again."
                )
            with storage_faults():
                content = make(board, index, given)
                # Paths stay the same from one version to the next, so this may have been read from another.
                if not given.get("version") == board.version == board.subject.version():
                    raise RobodataError("The dataset has been built again. The page follows in a moment.")
            return (
                Response(content, media_type=kind, headers={"Cache-Control": "private, max-age=3600"})
                if isinstance(content, bytes)
                else JSONResponse(content)
            )

        async def endpoint(request: Request) -> Response:
            return await anyio.to_thread.run_sync(answer, request.query_params, limiter=self._decoders)

        return endpoint

    def all(self) -> list[Route]:
        def strip(board: Board, index: int, given: Any) -> bytes:
            number = given.get("number", "")
            return viewing.strip(board, index, given.get("camera", ""), int(number[:9]) if number.isdecimal() else -1)

        return [
            Route("/api/datasets", self.datasets),
            Route("/api/episodes", self.episodes),
            Route("/api/decide", self.decide, methods=["POST"]),
            Route("/api/episode", self._about_episode("", lambda board, index, _: viewing.description(board))),
            Route(
                "/api/numbers",
                self._about_episode("application/octet-stream", lambda *given: viewing.numbers(*given[:2])),
            ),
            Route("/api/thumbnail", self._about_episode("image/jpeg", lambda *given: viewing.thumbnail(*given[:2]))),
            Route("/api/strip", self._about_episode("image/jpeg", strip)),
        ]


def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return JSONResponse({"error": f"{next(reversed(fault['loc']), 'The request')}: {fault['msg']}."}, 400)
    return JSONResponse({"error": str(error)}, 409)


def application(shelf: Shelf, host: str) -> Starlette:
    plotly = str(resources.files("plotly") / "package_data" / "plotly.min.js")
    routes = [
        *_Routes(shelf).all(),
        Route("/plotly.js", lambda _: FileResponse(plotly, headers={"Cache-Control": "max-age=86400"})),
        Mount("/", StaticFiles(packages=[(__package__, "page")], html=True)),
    ]
    handlers: dict[Any, Any] = {RobodataError: _refusal, ValidationError: _refusal}
    return Starlette(routes=routes, middleware=[Middleware(Guard, host=host)], exception_handlers=handlers)
