"""Locations behind an fsspec URL: ranged and cached reads, and retries with back-off."""

import io
import json
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import IO, Any, Self, TypeVar
from urllib.parse import urlsplit

from robodata_pipelines.deferred import fsspec, tenacity
from robodata_pipelines.errors import RobodataError, StorageError, UnreachableError, missing_extra
from robodata_pipelines.hashing import checksum
from robodata_pipelines.storage.location import Entry, LocalLocation, Location, retry_seconds, scratch_folder

Reply = TypeVar("Reply")
_SECRET = re.compile(r"secret|token|password|^key$|_key$|key_id|credential|connection_string", re.IGNORECASE)
_FINAL = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, TypeError, NotImplementedError)
_FINAL_NAMES = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError", "ProfileNotFound")
_STALE_CREDENTIALS = ("ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "SignatureDoesNotMatch", "400", "403")
_PASSING_STATUSES = (408, 409, 429)
_NO_BATCHES = ("MissingContentMD5", "InvalidRequest", "InvalidDigest", "BadDigest", "NotImplemented")
"""Older servers, such as MinIO before 2025-01-20, want an MD5 of a batch of deletes, which botocore no longer sends."""
_TIMES = ("LastModified", "mtime", "last_modified", "created")
_STAMPS = ("ETag", "etag", "blob_id", "Content-MD5", "Last-Modified")
_NO_LOGIN = ("anon", False)
"""The values of `token` by which gcsfs and the Hub look for no credentials."""
_EXTRAS = {"s3": "s3", "gs": "gs", "gcs": "gs", "hf": "hub"}
_HUB_LISTING_SECONDS = 30
_hub_listed: dict[str, float] = {}
_s3_clients: dict[tuple[str, str, int], Any] = {}
_ranges: dict[str, bool] = {}
_answered: set[tuple[str, str]] = set()
_BLOCK, _HELD_BLOCKS = 256 << 10, 64
_SMALL = 64 << 10
_MOST_AHEAD = 16 << 20


@dataclass(frozen=True)
class RemoteLocation(Location):
    """An object or a prefix behind a URL. `options` are fsspec's, as JSON."""

    protocol: str
    path: str
    options: str = field(repr=False)

    @classmethod
    def parse(cls, url: str, options: Mapping[str, Any]) -> Self:
        protocol, path = url.split("://", 1)
        if "@" in path.split("/")[0] or "?" in path:
            raise RobodataError(
                f"A {protocol}:// URL holds a login or a query, which would end up in logs. Put credentials in the "
                "environment, and other options under `storage_options`."
            )
        protocol = "s3" if protocol.lower() == "s3a" else protocol.lower()
        if protocol == "s3" and {"", ".", ".."} & {*path.rstrip("/").split("/")}:
            raise RobodataError(f"{url} has an empty part, or dots for one. Write it as s3://BUCKET/FOLDER.")
        _refuse_secrets(options)
        location = cls(protocol, path.rstrip("/"), json.dumps(options, sort_keys=True))
        return replace(location, path=location.fs._strip_protocol(f"{protocol}://{path}").rstrip("/"))

    def __str__(self) -> str:
        return self.path if "://" in self.path else f"{self.protocol}://{self.path}"

    @property
    def storage_options(self) -> dict[str, Any]:
        return dict(json.loads(self.options))

    @property
    def fs(self) -> Any:
        # fsspec would build a client for each thread, which costs as much as dozens of requests.
        shared = _s3_clients.get(key := (self.protocol, self.options, os.getpid()))
        if shared is not None and shared._cache.get(shared._fs_token) is shared:
            return shared
        options = self.storage_options
        if self.protocol == "s3":
            # `request` does the retrying, against one deadline.
            options["config_kwargs"] = {"retries": {"total_max_attempts": 1}} | options.get("config_kwargs", {})
        try:
            fs = fsspec.filesystem(self.protocol, use_listings_cache=self.protocol == "hf", **options)
        except ImportError as error:
            if extra := _EXTRAS.get(self.protocol):
                raise missing_extra(extra, f"{'A' if extra == 'gs' else 'An'} {self.protocol}:// URL") from None
            raise RobodataError(f"{self.protocol}:// URLs need another package: {error}") from None
        except (ValueError, TypeError) as error:
            raise RobodataError(f"Cannot use {self}: {error}. Check the URL and `storage_options`.") from None
        # The Hub's client lists a file's whole folder for each read of it, unless it may keep that listing.
        if self.protocol == "hf" and time.time() - _hub_listed.get(self.options, 0) > _HUB_LISTING_SECONDS:
            fs.invalidate_cache()
            _hub_listed[self.options] = time.time()
        if self.protocol == "s3":
            _s3_clients[key] = fs
        return fs

    @property
    def parent(self) -> Self:
        # A repository of the Hub is at the top, as a bucket is.
        is_top = self.protocol == "hf" and re.fullmatch(r"((datasets|spaces|buckets)/)?[^/]+/[^/]+", self.path)
        return replace(self, path="" if is_top else posixpath.dirname(self.path))

    def __truediv__(self, relative: str) -> Self:
        return replace(self, path=f"{self.path}/{relative}") if relative else self

    def request(self, action: Callable[[], Reply]) -> Reply:
        """Runs a request, and repeats it while its failure may pass."""
        server, seconds = (self.protocol, self.options), retry_seconds()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=tenacity.wait_exponential(0.2, max=5) + tenacity.wait_random(0, 0.2),
            # A server that has never answered is more likely mistyped than restarting.
            stop=tenacity.stop_after_delay(seconds if server in _answered else seconds / 8),
            reraise=True,
        )

        def attempt() -> Reply:
            try:
                return action()
            except OSError as error:
                if server not in _answered or error_code(error) not in _STALE_CREDENTIALS:
                    raise
            # They worked before, so they may have been rotated. A new client reads them again.
            type(self.fs).clear_instance_cache()
            return action()

        try:
            result: Reply = retrying(attempt)
        except (FileNotFoundError, FileExistsError):
            _answered.add(server)
            raise
        except Exception as error:
            raise UnreachableError(
                f"Cannot reach {self}: {error}. Check the server, `storage_options` and the credentials in the "
                "environment, then run again."
            ) from error
        _answered.add(server)
        return result

    def entry(self) -> Entry | None:
        with suppress(FileNotFoundError):
            return self._entry(self.request(lambda: self.fs.info(self.path)))
        return None

    def children(self) -> dict[str, Entry]:
        _hub_listed.clear()
        with suppress(FileNotFoundError):
            return self._relative(self.request(lambda: self.fs.ls(self.path, detail=True)))
        return {}

    def walk(self) -> dict[str, Entry]:
        _hub_listed.clear()
        with suppress(FileNotFoundError):
            files = self.request(lambda: self.fs.find(self.path, detail=True))
            return self._relative([info for name, info in files.items() if not name.endswith("/")])
        return {}

    def _relative(self, listing: list[dict[str, Any]]) -> dict[str, Entry]:
        prefix = f"{self.path}/"
        infos = {info["name"].rstrip("/"): info for info in listing if info["name"].rstrip("/").startswith(prefix)}
        return {name[len(prefix) :]: replace(self, path=name)._entry(info) for name, info in infos.items()}

    def _entry(self, info: Mapping[str, Any]) -> Entry:
        if info["type"] == "directory":
            return Entry(0, 0, "", is_dir=True)
        if info["size"] is None:
            # An HTTP index gives only names.
            info = self.request(lambda: self.fs.info(self.path))
        when = next((info[key] for key in _TIMES if info.get(key)), 0)
        modified = when.timestamp() if isinstance(when, datetime) else float(when)
        # FTP's time counts only if it has seconds. A server that gives nothing to go by costs a read of the file.
        ftp_time = "" if modified else re.sub(r".*\s.*", "", info.get("modify", ""))
        stamp = next((info[key] for key in _STAMPS if info.get(key)), modified or ftp_time)
        if stamp and info["size"] is not None:
            return Entry(int(info["size"]), modified, str(stamp).strip('"'))
        with self._downloaded() as file:
            return Entry(os.fstat(file.fileno()).st_size, modified, checksum(file))

    def _downloaded(self) -> IO[bytes]:
        """A local copy, which is gone once it is closed."""
        with scratch_folder() as folder:
            self.copy_to(LocalLocation(folder / "copy"))
            return (folder / "copy").open("rb")

    def read_bytes(self, start: int = 0, stop: int | None = None) -> bytes:
        if (start or stop is not None) and not self._serves_ranges():
            return self.read_bytes()[start:stop]
        # The Hub's client would read megabytes ahead.
        exact = {"cache_type": "none"} if self.protocol == "hf" else {}
        return bytes(self.request(lambda: self.fs.cat_file(self.path, start=start or None, end=stop, **exact)))

    def _serves_ranges(self) -> bool:
        """An HTTP server may answer a request for some bytes with the whole file, and fsspec does not look."""
        if not self.protocol.startswith("http"):
            return True
        host = urlsplit(self.path).netloc
        if host not in _ranges:
            reply = self.request(lambda: self.fs.cat_file(self.path, start=1, end=2))
            _ranges[host] = len(reply) == 1
        return _ranges[host]

    def read_exactly(self, start: int, stop: int) -> bytes:
        if len(content := self.read_bytes(start, stop)) != stop - start:
            raise StorageError(f"{self} gave {len(content)} bytes, not the {stop - start} asked for. Run again.")
        return content

    def open(self) -> IO[bytes]:
        if self.protocol == "s3":
            head, size = self.request(self._head_and_size)
            return io.BufferedReader(RangedFile(self.read_exactly, size, head))
        if (entry := self.entry()) is None:
            raise FileNotFoundError(2, "No such object", str(self))
        if entry.size < 2 or not self._serves_ranges():
            return self._downloaded()
        return io.BufferedReader(RangedFile(self.read_exactly, entry.size))

    def _head_and_size(self) -> tuple[bytes, int]:
        """The reply with an object's first block also gives its size, so a small object costs one request."""
        fs, (bucket, _, key) = self.fs, self.path.partition("/")
        try:
            reply = fs.call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes=0-{_BLOCK - 1}", **fs.req_kw)
        except FileNotFoundError:
            raise FileNotFoundError(2, "No such object", str(self)) from None
        except OSError as error:
            if error_code(error) == "InvalidRange":
                return b"", 0
            raise

        async def read() -> bytes:
            with closing(reply["Body"]) as body:
                return bytes(await body.read())

        head = fsspec.asyn.sync(fs.loop, read)
        return head, int(reply.get("ContentRange", f"/{len(head)}").rpartition("/")[2])

    def write_bytes(self, content: bytes) -> None:
        self._write(lambda: self.fs.pipe_file(self.path, content))

    @contextmanager
    def writing(self) -> Iterator[Path]:
        with scratch_folder() as folder:
            path = folder / "upload"
            yield path
            self._write(lambda: self.fs.put_file(str(path), self.path, chunksize=16 << 20, max_concurrency=2))

    def _write(self, action: Callable[[], object]) -> None:
        try:
            self.request(action)
        except FileNotFoundError as error:
            raise StorageError(f"Cannot write {self}: {error}. Check that the bucket exists.") from None

    def copy_to(self, target: Location) -> None:
        if isinstance(target, type(self)) and (target.protocol, target.options) == (self.protocol, self.options):
            self.request(lambda: self.fs.cp_file(self.path, target.path))
        elif isinstance(target, LocalLocation):
            with target.writing() as path:
                self.request(lambda: self.fs.get_file(self.path, str(path)))
        else:
            super().copy_to(target)

    def remove(self) -> None:
        paths = [f"{self.path}/{name}" for name in self.walk()] or [self.path]
        with suppress(FileNotFoundError):
            if self.protocol == "s3":
                # `rm` would read the keys as glob patterns.
                with ThreadPoolExecutor(8) as threads:
                    list(threads.map(self._delete, (paths[at : at + 1000] for at in range(0, len(paths), 1000))))
            else:
                self.request(lambda: [self.fs.rm_file(path) for path in paths])

    def _delete(self, paths: list[str]) -> None:
        bucket = self.path.split("/")[0]
        batch = {"Objects": [{"Key": path[len(bucket) + 1 :]} for path in paths], "Quiet": True}
        try:
            reply = self.request(lambda: self.fs.call_s3("delete_objects", Bucket=bucket, Delete=batch))
        except UnreachableError as error:
            if error_code(error) not in _NO_BATCHES:
                raise
            for path in paths:
                self._delete_one(bucket, path[len(bucket) + 1 :])
            return
        for failed in reply.get("Errors", ())[:1]:
            raise StorageError(f"{failed.get('Key')} cannot be deleted: {failed.get('Code')}")

    def _delete_one(self, bucket: str, key: str) -> None:
        with suppress(FileNotFoundError):
            self.request(lambda: self.fs.call_s3("delete_object", Bucket=bucket, Key=key))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _s3_reply(error: BaseException) -> dict[str, Any]:
    replies = (getattr(cause, "response", None) for cause in _causes(error))
    return next((reply for reply in replies if isinstance(reply, dict)), {})


def error_code(error: BaseException) -> str:
    """The code of the S3 reply behind an error, if there is one."""
    return str(_s3_reply(error).get("Error", {}).get("Code", ""))


def _http_status(error: BaseException) -> int:
    """As botocore, aiohttp, gcsfs, requests or httpx give it. 0 if the server has not replied."""
    statuses = [_s3_reply(error).get("ResponseMetadata", {}).get("HTTPStatusCode")]
    for cause in _causes(error):
        statuses += [getattr(cause, name, None) for name in ("status", "code")]
        statuses.append(getattr(getattr(cause, "response", None), "status_code", None))
    return next((status for status in statuses if isinstance(status, int)), 0)


def _is_transient(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, _FINAL) or type(error).__name__ in _FINAL_NAMES:
        return False
    if 400 <= (status := _http_status(error)) < 500:
        return status in _PASSING_STATUSES
    return not error_code(error).startswith(("Invalid", "NotImplemented"))


def _refuse_secrets(options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        if isinstance(value, Mapping):
            _refuse_secrets(value)
        elif (_SECRET.search(key) and value not in _NO_LOGIN) or re.search(r"://[^/]*@", str(value)):
            raise RobodataError(
                f"storage_options.{key} is or holds a credential. Remove it, and set it in the environment "
                "(for S3: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE)."
            )


class RangedFile(io.RawIOBase):
    """Scattered small reads share cached blocks, as in HDF5, zip and parquet. Large or successive ones read ahead."""

    def __init__(
        self, fetch: Callable[[int, int], bytes], size: int, head: bytes = b"", most_ahead: int = _MOST_AHEAD
    ) -> None:
        """`head` is the first block, if that is at hand."""
        self._fetch, self._size, self._position, self._most_ahead = fetch, size, 0, most_ahead
        self._blocks = {0: head} if head else {}
        self._window, self._window_start, self._block_end = b"", 0, len(head) or -1

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._position + len(view), self._size)
        if start >= stop:
            return 0
        content = self._read(start, stop)
        view[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _read(self, start: int, stop: int) -> memoryview:
        """At least the first of these bytes."""
        end, first = self._window_start + len(self._window), start // _BLOCK * _BLOCK
        if not self._window_start <= start < end:
            follows = (self._window and start == end) or start == self._block_end
            if first in self._blocks or (stop - start < _SMALL and not follows):
                return memoryview(self._block(first))[start - first : stop - first]
            ahead = min(max(2 * len(self._window), 4 * _BLOCK), self._most_ahead) if follows else 0
            stop_fetching, self._window = min(max(stop + _SMALL, start + ahead), self._size), b""
            self._window, self._window_start = self._fetch(start, stop_fetching), start
        return memoryview(self._window)[start - self._window_start : stop - self._window_start]

    def _block(self, first: int) -> bytes:
        if not (block := self._blocks.pop(first, b"")):
            self._block_end = min(first + _BLOCK, self._size)
            block = self._fetch(first, self._block_end)
        if len(self._blocks) >= _HELD_BLOCKS:
            del self._blocks[next(iter(self._blocks))]
        self._blocks[first] = block
        return block
