"""Ports for the two servers, and the links from Dagster to the review page."""

import os
import socket
from contextlib import suppress
from urllib.parse import urlencode

from robodata_pipelines.errors import RobodataError

REVIEW_VARIABLE = "ROBODATA_REVIEW_URL"


def listen(host: str, port: int | None, flag: str, usual: int = 0) -> socket.socket:
    """Without a `port`, on the usual one if that is free, and else on any."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with suppress(OSError, OverflowError):
            return socket.create_server((host, usual), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise RobodataError(
            f"Cannot listen on {host}:{port or usual} ({reason}). Choose another with {flag}."
        ) from None


def address(host: str, port: int) -> str:
    name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return f"http://{name}:{port}"


def review_link(kind: str, key: str, source: str = "") -> str:
    """To an output of the lab, or to one of its episodes. Empty if no review page is known to run."""
    base, query = os.environ.get(REVIEW_VARIABLE), {"dataset": f"{kind}/{key}"} | ({"source": source} if source else {})
    return f"{base.rstrip('/')}/?{urlencode(query)}" if base else ""
