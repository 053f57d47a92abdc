"""Which of a dataset's files stay in the lab, and how the others speak of a merge's members."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from robodata_pipelines.deferred import pathspec
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.root import CARD, MANIFEST, MANIFEST_FOLDER, ManifestRoot
from robodata_pipelines.serialization import load
from robodata_pipelines.settings.decisions import REVIEW
from robodata_pipelines.settings.layers import SETTINGS_FILES
from robodata_pipelines.storage.location import Location

Value = TypeVar("Value")
GITIGNORE = ".gitignore"
_STRAY = (".env", ".env.*", "*~")
PRIVATE = (f"/{MANIFEST}", f"/{MANIFEST_FOLDER}", REVIEW, f"*.{REVIEW}", *SETTINGS_FILES, "robodata.yaml", *_STRAY)
"""As lines of a .gitignore, which the Hub obeys whichever tool uploads."""
_COMMENT = "# robodata's private records. They name machines and people, and no trainer needs them."
MEMBER_FOLDER = "meta/members/"
MEMBER_LIST = "meta/robodata_members.json"
"""Each member's licence, by its public name. A member of a member is `outer/inner`."""
EPISODE_NOTES = "meta/robodata_episodes.json"


@dataclass(frozen=True)
class EpisodeNotes:
    """What a copy without the manifest needs, so that no held-out episode enters training by way of it."""

    identities: dict[str, str] = field(default_factory=dict)
    """By the identity of an episode's rows: that of its recording, where those differ."""
    episodes: int = 0
    held_out: tuple[int, ...] = ()
    """Of so many `episodes`, the indices of those that their source has declared as not for training."""
    is_held_out: bool = False


def read_episode_notes(folder: Location) -> EpisodeNotes:
    return load((folder / EPISODE_NOTES).read_if_present(), EpisodeNotes) or EpisodeNotes()


def is_description(path: str) -> bool:
    """Whether a file only describes the dataset. Every build renews it, and it is no part of the version id."""
    is_members_card = path.startswith(MEMBER_FOLDER) and path.endswith(f"/{CARD}")
    return is_members_card or path in (CARD, GITIGNORE, MEMBER_LIST, EPISODE_NOTES)


def ignored_lines(folder: Location) -> list[str]:
    return ((folder / GITIGNORE).read_if_present() or b"").decode("utf-8-sig", "surrogateescape").splitlines()


def gitignore(lines: Iterable[str], added: Iterable[str] = ()) -> bytes:
    """These lines, the `added` ones that they lack, and the private files after any `!` that could bring one back."""
    lines = list(lines)
    lines += [line for line in added if line not in (*lines, *PRIVATE, _COMMENT)]
    last = max((number for number, line in enumerate(lines) if line.startswith("!")), default=0)
    if lacking := [line for line in PRIVATE if line not in lines[last:]]:
        lines += [_COMMENT, *lacking]
    return "".join(f"{line}\n" for line in lines).encode("utf-8", "surrogateescape")


def ignores(lines: Iterable[str]) -> Callable[[str], bool]:
    """A test of paths. As in git, a line that is no valid pattern matches nothing."""
    patterns = []
    for line in lines:
        try:
            patterns += pathspec.GitIgnoreSpec.from_lines([line]).patterns
        except (ValueError, re.error):
            continue
    matches: Callable[[str], bool] = pathspec.GitIgnoreSpec(patterns).match_file
    return matches


def line_for(path: str) -> str:
    """The line of a .gitignore that names just this file."""
    return "/" + re.sub(r"([\\*?\[\] ])", r"\\\1", path)


def folder_of(member: str) -> str:
    """Where the files of the member with this public name lie."""
    return "".join(f"{MEMBER_FOLDER}{name}/" for name in member.split("/"))


def public_name(member: str, folder: str) -> str:
    """Members in folders of one name are told apart by the folders above, which may be named after a person."""
    return f"{folder}{_ending(member)}" if member.endswith(f"_{folder}") else member


def older_names(manifest: ManifestRoot | None, chains: Iterable[str]) -> dict[str, str]:
    """For an older release's merge: the public names that differ. Its copies know only that such members end alike."""
    if not manifest or GITIGNORE in manifest.files or MEMBER_LIST in manifest.files:
        return {}
    folders = {origin.member: origin.place.rpartition("/")[2] for origin in manifest.origins if origin.member}
    if not folders:
        endings = {name: name.rpartition("_")[2] for name in (chain.partition("/")[0] for chain in chains)}
        uses = Counter(endings.values())
        folders = {name: ending for name, ending in endings.items() if uses[ending] > 1}
    names = {member: public_name(member, folder) for member, folder in folders.items()}
    return {member: name for member, name in names.items() if member != name}


def with_names(chains: Mapping[str, Value], names: Mapping[str, str]) -> dict[str, Value]:
    parts = ((key.partition("/"), value) for key, value in chains.items())
    return {names.get(head, head) + slash + rest: value for (head, slash, rest), value in parts}


def find_public_name(member: str, names: Iterable[str]) -> str | None:
    """The one of these public names that stands for a member, or for a subfolder in one."""
    head, slash, rest = member.partition("/")
    return next((name for name in names if name == member or name.endswith(_ending(head) + slash + rest)), None)


def public_folder(name: str) -> str:
    """What an upload calls a subfolder, which may be named after a person."""
    return name if re.fullmatch(r"folder-[0-9a-f]{6}", name) else f"folder{_ending(name)}"


def public_chain(chain: str, members: Collection[str]) -> str:
    """A chain is named by a member, a subfolder, or both. Of those only the `members` are public."""
    parts = chain.split("/") if chain else []
    kept = max((end for end in range(len(parts) + 1) if "/".join(parts[:end]) in members), default=0)
    return "/".join([*parts[:kept], *map(public_folder, parts[kept:])])


def _ending(member: str) -> str:
    return f"-{fingerprint(member)[:6]}"


def read_licenses(folder: Location) -> dict[str, str]:
    """Empty for a member that states none."""
    members = load((folder / MEMBER_LIST).read_if_present(), dict[str, dict[str, str | None]]) or {}
    return {name: member.get("license") or "" for name, member in members.items()}


def dump_licenses(licenses: Mapping[str, str]) -> bytes:
    return json.dumps({name: {"license": text or None} for name, text in licenses.items()}, indent=4).encode()
