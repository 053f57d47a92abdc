"""Which robodata-pipelines this is."""

from functools import cache
from pathlib import Path

from robodata_pipelines.hashing import fingerprint

__version__ = "0.1.0"


@cache
def release() -> str:
    """The version, and a digest of the source, since two installs from git can share a version."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return f"{__version__}+{fingerprint([path.read_text('utf-8') for path in sources])[:8]}"
