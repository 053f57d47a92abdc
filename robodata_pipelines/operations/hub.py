"""A dataset repository on the Hugging Face Hub, through huggingface_hub."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from robodata_pipelines.deferred import huggingface_hub
from robodata_pipelines.errors import PassingError, RobodataError, missing_extra

_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN to a token that may write."
_REMEDIES = {
    401: _LOG_IN,
    403: "Check that your token may write to that owner's datasets, and that their storage is not full.",
    404: "Check the owner's name, and that your token may write to their datasets.",
    412: "Somebody else has pushed meanwhile. Push again to replace that.",
}
_AGAIN = "Push again: files that have arrived are not sent twice."


def _status(error: BaseException | None) -> int:
    """0 if the Hub did not answer."""
    while error and getattr(error, "response", None) is None:
        error = error.__cause__
    return int(getattr(getattr(error, "response", None), "status_code", 0))


class Repository:
    """`head` is the commit that this push builds on, so that it cannot mix with another."""

    def __init__(self, repo_id: str) -> None:
        if not importlib.util.find_spec("huggingface_hub"):
            raise missing_extra("hub", "`push`")
        if not huggingface_hub.get_token():
            raise RobodataError(f"You are not logged in to the Hugging Face Hub. {_LOG_IN}")
        self._api, self.repo_id = huggingface_hub.HfApi(), repo_id
        self.url, self.head, self.is_private = f"{self._api.endpoint}/datasets/{repo_id}", "", True

    @contextmanager
    def _requests(self) -> Iterator[None]:
        """The errors have no common class: they come from requests, httpx or Xet, by release."""
        had_bars = not huggingface_hub.utils.are_progress_bars_disabled()
        if had_bars:
            huggingface_hub.utils.disable_progress_bars()
        try:
            yield
        except Exception as error:
            status, cause = _status(error), error.__cause__ if isinstance(error, RuntimeError) else None
            reason = " ".join(str(getattr(cause or error, "server_message", None) or cause or error).split()).rstrip(
                "."
            )
            if 400 <= status < 500 and status not in (408, 429):
                remedy = _REMEDIES.get(status, "Put that right, and push again.")
                raise RobodataError(
                    f"The Hub refused the push to {self.repo_id} ({status}): {reason}. {remedy}"
                ) from error
            raise PassingError(f"The push to {self.url} failed: {reason}. Check the connection. {_AGAIN}") from error
        finally:
            if had_bars:
                huggingface_hub.utils.enable_progress_bars()

    def _call(self, method: str, *arguments: object, **options: object) -> Any:
        with self._requests():
            result = getattr(self._api, method)(self.repo_id, *arguments, repo_type="dataset", **options)
            return list(result) if isinstance(result, Iterator) else result

    def open(self, private: bool) -> None:
        """Creates it if there is none. One that exists keeps its visibility."""
        self._call("create_repo", private=private, exist_ok=True)
        info = self._call("repo_info")
        self.head, self.is_private = info.sha, bool(info.private)

    def files(self) -> dict[str, str]:
        """By path: the SHA-256 of a large file, or git's id of a small one."""
        entries = self._call("list_repo_tree", recursive=True, revision=self.head)
        files = (entry for entry in entries if hasattr(entry, "blob_id"))
        return {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}

    def has_branch(self, name: str) -> bool:
        return any(branch.name == name for branch in self._call("list_repo_refs").branches)

    def send(self, additions: Sequence[Any], gitignore: str) -> None:
        """Large files go now, and stay unseen until a commit names them. The others go with the commit."""
        self._call("preupload_lfs_files", additions, gitignore_content=gitignore)

    def commit(self, operations: Sequence[Any], message: str) -> None:
        self.head = self._call("create_commit", operations, commit_message=message, parent_commit=self.head).oid

    def move_tag(self, tag: str) -> bool:
        """To the head; False if it is there. The Hub can only delete a tag and create it again."""
        is_tagged = any(ref.name == tag for ref in self._call("list_repo_refs").tags)
        old = self._call("repo_info", revision=tag).sha if is_tagged else None
        if old == self.head:
            return False
        try:
            if old:
                self._call("delete_tag", tag=tag)
            self._call("create_tag", tag=tag, revision=self.head)
        except BaseException:
            # lerobot cannot load a repository without the tag.
            with suppress(RobodataError):
                if old:
                    self._call("create_tag", tag=tag, revision=old, exist_ok=True)
            raise
        return True

    def make_public(self) -> None:
        self._call("update_repo_settings", private=False)
        self.is_private = False
