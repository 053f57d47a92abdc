"""One episode's files as a tree of arrays."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import yaml

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats.container import MEMBERS, Container, Stored, Tree, is_ignored, plain, reading
from robodata_pipelines.recordings.formats.folders import columns, delimited, documents, finding, names, recorders
from robodata_pipelines.recordings.formats.folders.columns import CLOCK, Column, Table, is_bookkeeping
from robodata_pipelines.recordings.formats.folders.documents import OnDisk, Unusable
from robodata_pipelines.recordings.formats.folders.names import PICTURES, TABLES, VIDEOS, has_ending
from robodata_pipelines.recordings.formats.folders.series import Series, series_in
from robodata_pipelines.recordings.model import NotARecordingError, UnfinishedError, Video
from robodata_pipelines.storage.location import Entry, LocalLocation

_MAX_NOTE_BYTES, _MAX_PICTURE_BYTES = 64 << 10, 256 << 20
_TELLING = re.compile(
    r"(?<![a-z])(obs|observations?|actions?|states?|left|right|arms?|hands?|grippers?|leader|follower|master|puppet"
    r"|commands?|cmd|targets?|cam|cameras?|imu|force|transformed)(?![a-z])",
    re.IGNORECASE,
)
"""In the path of a table: the words without which its columns would mean something else."""
_AGAIN = "Restore it, record the episode again, or `exclude` it"


class FolderContainer(Container):
    """Reads its tables when it is opened. Pictures and large arrays stay in their files until they are asked for."""

    name, known_as = "folder", "folders of pictures and tables"
    has_only_flat_layouts = True
    more_sidecars = ("../metadata.yaml",)

    @staticmethod
    def sidecar(path: str, content: bytes, recording: str) -> Any:
        if not path.endswith(".yaml"):
            return Container.sidecar(path, content, recording)
        try:
            return recorders.of_listed_episode(recorders.parsed_yaml(content), recording)
        except yaml.YAMLError as error:
            raise ValueError from error

    def _open_file(self) -> None:
        self._opened, self._tree = ExitStack(), Tree(attrs={"": {}})
        self._path, *self._members = self.file.split(MEMBERS)
        self._files: dict[str, Entry] = {}
        self._inner: dict[str, str] = {}
        """By each file that may be data: its path within the episode."""
        self._columns: dict[str, Column] = {}
        self._named: set[str] = set()
        """The files that a table names."""

    def close(self) -> None:
        self._opened.close()

    def tree(self) -> Tree:
        return self._tree if self._arrays or self._tree.faults else self._without_steps()

    def _without_steps(self) -> Tree:
        if has_ending(self._path, TABLES):
            raise NotARecordingError("it holds no steps")
        raise UnfinishedError(f"it has no table with a row for each step. {_AGAIN}")

    def _stored(self, path: str) -> Stored:
        return Stored(self.file, path, self._arrays[path].shape, self._arrays[path].dtype).checked()

    def _slice(self, path: str, start: int, stop: int) -> Array:
        column = self._arrays[path]
        return column.rows(start, stop) if isinstance(column, OnDisk) else column[start:stop]

    @cached_property
    def _arrays(self) -> dict[str, Array | OnDisk]:
        with reading("the folder"):
            self._list_files()
            self._read_all()
        tree, arrays = self._tree, dict[str, Array | OnDisk]()
        renamed = recorders.keys_for(self._columns)
        for stored_key, column in self._columns.items():
            if not (key := renamed.get(stored_key, stored_key)):
                continue
            if not isinstance(column, Unusable):
                arrays[key] = column
                tree.add(key, Stored(self.file, key, column.shape, column.dtype).checked)
                tree.attrs |= {key: tree.attrs.pop(stored_key)} if stored_key in tree.attrs else {}
            elif column.is_damage and (roles.is_signal(key) or is_bookkeeping(key) or _is_camera(key)):
                tree.faults[key] = BadEpisodeError(f"'{key}' {column.reason}. Mend it, or `drop` it")
            else:
                tree.skipped[key] = f"it {column.reason}"
        tree.attrs[""] = recorders.notes_from(tree.attrs[""]) | tree.attrs[""]
        tree.convention = recorders.convention_for(arrays)
        return arrays

    def _list_files(self) -> None:
        folders = [posixpath.dirname(member).split("/") for member in self._members]
        label, pending = finding.label_of(self._path), [(member, member) for member in self._members]
        while pending:
            member, path = pending.pop()
            entry = (self.folder / path).entry()
            found = (self.folder / path).walk() if entry and entry.is_dir else {"": entry} if entry else {}
            for name, file in found.items():
                full = posixpath.join(path, name).rstrip("/")
                if any(map(is_ignored, name.split("/"))) or (
                    not full.isascii() and full.encode(errors="replace").decode() != full
                ):
                    continue
                if file.is_link and (file.is_broken_link or not self.folder.contains(self.folder / full)):
                    continue
                if file.is_dir:
                    pending += [(member, full)] if path == member else []
                elif finding.is_read(full):
                    self._files[full] = file
                    inside = full[len(member) :].lstrip("/")
                    own = [step for step in member.split("/")[:-1] if not all(step in each for each in folders)]
                    if not inside:
                        inside = posixpath.basename(full)
                        inside = inside.removeprefix(label).lstrip("_-") if re.search(r"\d", label) else inside
                        inside = (
                            f"data{inside}" if inside.startswith(".") and inside.count(".") == 1 else inside.lstrip(".")
                        )
                    self._inner[full] = posixpath.join(*own, inside)
        steps = {path: posixpath.splitext(inner)[0].split("/") for path, inner in self._inner.items()}
        self._inner = {path: self._inner[path] for path in sorted(steps) if not any(map(names.is_stray, steps[path]))}

    def _read_all(self) -> None:
        """Tables come first, since they may name the other files."""
        paths = {inner: path for path, inner in self._inner.items()}
        if len(paths) < len(self._inner):
            twice = Counter(self._inner.values()).most_common(1)[0][0]
            raise BadEpisodeError(f"two of its files or folders both hold its {twice}. Remove one")
        files = [inner for inner in paths if _is_table(inner)]
        series = [each for each in series_in(files) if _is_of_steps(each)]
        in_series = {file for each in series for file in each.files}
        video_times = self._find_videos(paths)
        tables: dict[str, Table] = {}
        for inner in (inner for inner in files if inner not in in_series and paths[inner] not in video_times):
            with self._blaming(posixpath.splitext(inner)[0]):
                tables[inner] = self._table(paths[inner])
        for each in series:
            with self._blaming(place := posixpath.join(each.folder, each.name).rstrip("/")):
                tables[f"{place or 'data'}.steps"] = self._table_of_steps(each, paths, self._lengths(tables))
        for inner, table in tables.items():
            self._follow_names(table, posixpath.dirname(paths.get(inner, self._path)))
        self._add_tables(tables)
        unnamed = [inner for inner, path in paths.items() if has_ending(inner, PICTURES) and path not in self._named]
        named_in = {posixpath.dirname(self._inner.get(path, "/")) for path in self._named}
        has_rows = bool(self._columns)
        self._add_pictures(
            [each for each in series_in(unnamed) if has_rows and each.files[1:]], paths, tables, named_in
        )
        self._add_notes(paths)
        if any(map(_is_camera, self._columns)) or len(self._tree.videos) > 1:
            self._tree.videos = [video for video in self._tree.videos if video.camera != "video"]
        self._tree.linked = sorted(self._named - self._files.keys())

    @contextmanager
    def _blaming(self, key: str) -> Iterator[None]:
        """What cannot be read costs the episode, unless `drop` names it."""
        try:
            yield
        except BadEpisodeError as error:
            self._tree.faults[key] = error

    def _document(self, path: str, opened: ExitStack) -> Any:
        return documents.read(self.folder / path, self._files[path].size, posixpath.basename(path), opened)

    def _table(self, path: str) -> Table:
        table, document = Table(posixpath.basename(path)), self._document(path, self._opened)
        table.add("", document)
        if names.is_note(path) and isinstance(document, dict) and not any(map(roles.is_signal, table.columns)):
            return Table(table.name, notes=table.notes | document)
        return table

    def _table_of_steps(self, series: Series, paths: dict[str, str], lengths: Sequence[int]) -> Table:
        if fault := series.fault(lengths if series.counts == "steps" else (), ()):
            raise UnfinishedError(f"{fault}. {_AGAIN}")
        table = Table(series.pattern)
        table.add_steps("", [self._step(paths[file]) for file in series.files])
        if series.counts == "nanoseconds":
            table.add_clock("", series.numbers)
        return table

    def _step(self, path: str) -> Any:
        """What one step file holds, without its large values."""

        def light(value: Any, keys: tuple[str, ...]) -> Any:
            if isinstance(value, dict):
                return {key: light(item, (*keys, key)) for key, item in value.items()}
            return columns.as_large(value, partial(self._in_step, path, keys))

        return light(self._in_step(path, ()), ())

    def _in_step(self, path: str, keys: tuple[str, ...]) -> Any:
        def whole(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: whole(item) for key, item in value.items()}
            return value.rows(0, len(value)) if isinstance(value, OnDisk) else value

        with ExitStack() as opened:
            value = self._document(path, opened)
            for key in keys:
                value = value[key]
            return whole(value)

    @staticmethod
    def _lengths(tables: dict[str, Table]) -> list[int]:
        arrays = (column for table in tables.values() for column in table.columns.values())
        return sorted({len(column) for column in arrays if not isinstance(column, Unusable)})

    def _follow_names(self, table: Table, beside: str) -> None:
        """A column of file names becomes those pictures. Names of videos add those."""
        for key, column in list(table.columns.items()):
            if not isinstance(column, np.ndarray) or column.dtype.kind != "O" or column.ndim > 1:
                continue
            texts = [text for text in column.tolist() if isinstance(text, str)]
            if texts and all(has_ending(text, (*VIDEOS, ".pt")) for text in texts):
                del table.columns[key]
                self._add_videos(
                    [self._resolved(text, beside) for text in dict.fromkeys(texts) if has_ending(text, VIDEOS)]
                )
            elif 2 * sum(has_ending(text, PICTURES) for text in texts) > len(column):
                del table.columns[key]
                key = re.sub(r"[_. ]?(file_?name|file|path|name)s?$", "", key, flags=re.I).rstrip("/") or "image"
                with self._blaming(key):
                    files = [self._resolved(text, beside) for text in texts]
                    self._named.update(filter(None, files))
                    if (row := next((row for row, file in enumerate(files) if not file), None)) is not None:
                        cause = f"the picture '{texts[row]}' that row {row + 1} of {table.name} names is missing"
                        raise UnfinishedError(f"{cause}. {_AGAIN}")
                    table.columns[key] = self._pictures(files)

    def _resolved(self, text: str, beside: str) -> str:
        """The file that a table means. It may give the path from a folder above, or as on the recorder's machine."""
        steps = [step for step in text.replace("\\", "/").split("/") if step not in ("", ".")]
        nearby = [posixpath.join(folder, *steps) for folder in (beside, *finding.folders_of(beside))]
        nearby = [path for path in map(posixpath.normpath, nearby) if not path.startswith("..")]
        if own := next((path for path in nearby if path in self._files), ""):
            return own
        fitting = self._by_name.get(steps[-1], []) if steps else []
        for count in range(2, len(steps) + 1):
            is_needed = len(fitting) > 1 or (count == 2 and len(self._picture_folders) > 1)
            fitting = [path for path in fitting if not is_needed or path.split("/")[-count:] == steps[-count:]]
        if len(fitting) == 1:
            return fitting[0]
        elsewhere = (path for path in nearby if steps and self.folder.contains(self.folder / path))
        return next((path for path in elsewhere if (entry := (self.folder / path).entry()) and not entry.is_dir), "")

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name: dict[str, list[str]] = {}
        for path in self._files:
            by_name.setdefault(posixpath.basename(path), []).append(path)
        return by_name

    @cached_property
    def _picture_folders(self) -> set[str]:
        return {posixpath.dirname(path) for path in self._files if has_ending(path, PICTURES + VIDEOS)}

    def _pictures(self, paths: Sequence[str]) -> OnDisk:
        for path in (path for path in paths if path in self._files):
            if not self._files[path].size:
                raise UnfinishedError(f"the picture {path} is empty. {_AGAIN}")

        def read(path: str) -> bytes:
            with reading(path):
                size = self._files[path].size if path in self._files else 0
                documents.check_size(size, _MAX_PICTURE_BYTES, path)
                return (self.folder / path).read_bytes(0, None if size else _MAX_PICTURE_BYTES)

        def rows(start: int, stop: int) -> Array:
            if isinstance(self.folder, LocalLocation):
                return columns.objects(list(map(read, paths[start:stop])))
            with ThreadPoolExecutor(16) as requests:
                return columns.objects(list(requests.map(read, paths[start:stop])))

        return OnDisk((len(paths),), np.dtype(object), rows)

    def _add_tables(self, tables: dict[str, Table]) -> None:
        """A column keeps its own name as its key, unless its table's name is needed to tell what it is."""
        keys = {inner: _keys_of(inner, table) for inner, table in tables.items()}
        counts = Counter(key for new in keys.values() for key in new.values())
        for inner, table in tables.items():
            place = posixpath.splitext(inner)[0]
            if shared := [key for key in keys[inner].values() if counts[key] > 1]:
                if (core := next(filter(roles.is_core, shared), "")) and not roles.outcome(core):
                    remedy = "If each is an episode, say so with `episodes: {folders: GLOB}`. Otherwise remove one"
                    raise BadEpisodeError(f"{table.name} and another of its files both hold '{core}'. {remedy}")
                keys[inner] = {key: f"{place}/{key}".rstrip("/") for key in table.columns}
            for key, column in table.columns.items():
                if (new := keys[inner][key]) in self._columns:
                    raise BadEpisodeError(f"{table.name} and another of its files both hold '{new}'. Remove one")
                is_unusable = isinstance(column, Unusable) and column.is_damage
                self._columns[new] = Unusable(f"in {table.name} {column.reason}", True) if is_unusable else column  # type: ignore[union-attr]
                self._tree.attrs |= {new: {"names": table.labels[key]}} if key in table.labels else {}
            self._tree.attrs[""] = table.notes | self._tree.attrs[""]
        self._tree.is_paired_by_time = any(table.is_dated for table in tables.values()) and _have_clocks(tables)

    def _add_pictures(
        self, series: list[Series], paths: dict[str, str], tables: dict[str, Table], named_in: set[str]
    ) -> None:
        """Where a table names the pictures of a folder, any others in it are left over."""
        series = [each for each in series if each.folder not in named_in]
        lengths, starts = self._lengths(tables), [each.numbers[0] for each in series if each.counts == "steps"]
        counters = [
            column for key, column in self._columns.items() if is_bookkeeping(key) and isinstance(column, np.ndarray)
        ]
        counters = [column for column in counters if column.ndim == 1 and column.dtype.kind in "iu"]
        for each in series:
            key = posixpath.join(each.folder, each.name).rstrip("/") or "image"
            key = key if key not in self._columns else f"{key}_{each.files[0].rpartition('.')[2]}"
            with self._blaming(key):
                files = dict(zip(each.numbers, each.files, strict=True))
                is_timed = each.counts == "nanoseconds" and _have_clocks(tables)
                # A table may count the same numbers, with the same gaps.
                is_listed = len(files) == len(each.files) and any(
                    column.tolist() == each.numbers for column in counters
                )
                if not is_listed and (fault := each.fault(() if is_timed else lengths, starts)):
                    raise UnfinishedError(f"{fault}, so the later pictures would be out of step. {_AGAIN}")
                self._columns[key] = self._pictures([paths[file] for file in each.files])
                if is_timed and not any(roles.clock_owner(other) == key for other in self._columns):
                    self._columns[f"{key}/{CLOCK}"] = np.array(each.numbers, np.int64)
                self._tree.is_paired_by_time |= is_timed

    def _find_videos(self, paths: dict[str, str]) -> set[str]:
        """Adds those among its files, and returns the files of times that are only theirs."""
        videos = [inner for inner in paths if has_ending(inner, VIDEOS)]
        for inner in (inner for inner in videos if "depth" in names.stem(inner).lower()):
            self._tree.skipped[inner] = "it is depth that is packed into a video, in a way that only its recorder knows"
        videos = [inner for inner in videos if inner not in self._tree.skipped]
        times = {
            inner: named[1]
            for inner in paths
            if _is_table(inner) and (named := names.TIMES.fullmatch(names.stem(inner)))
        }
        folders, used = Counter(map(posixpath.dirname, videos)), set()
        for inner in videos:
            folder = posixpath.dirname(inner)
            owners = (names.stem(inner), *[""] * (folders[folder] == 1))
            own = [file for file, owner in times.items() if posixpath.dirname(file) == folder and owner in owners]
            used |= {paths[file] for file in own if folder or times[file]}
            words = [word for word in posixpath.splitext(inner)[0].split("/") if word.lower() not in _NO_CAMERA_NAME]
            self._tree.videos.append(
                Video("_".join(words) or "video", paths[inner], tuple(paths[file] for file in own))
            )
        return used

    def _add_videos(self, paths: list[str]) -> None:
        if not all(paths):
            raise UnfinishedError(f"a video that it names is missing. {_AGAIN}")
        known = {video.path for video in self._tree.videos}
        for place, path in enumerate(paths):
            self._named.add(path)
            self._tree.videos += [] if path in known else [Video(str(place), path, ())]

    def _add_notes(self, paths: dict[str, str]) -> None:
        """A small text is a note under its file's name, as `lang.txt` is."""
        for inner, path in paths.items():
            if (
                has_ending(inner, (".txt", ".yaml", ".yml"))
                and not _is_table(inner)
                and self._files[path].size < _MAX_NOTE_BYTES
            ):
                try:
                    content = (self.folder / path).read_bytes()
                    if has_ending(inner, (".txt",)):
                        note = {names.stem(inner): plain(delimited.text_of(content).strip().partition("\n")[0].strip())}
                    else:
                        note = self.sidecar(".yaml", content, "") or {}
                except (ValueError, RecursionError):
                    self._tree.skipped[inner] = "it cannot be read as a note"
                else:
                    self._tree.attrs[""] = note | self._tree.attrs[""]


_NO_CAMERA_NAME = ("videos", "video", "recordings", "mp4", "rgb", "color", "data")


def _is_table(inner: str) -> bool:
    is_numbers = names.SIGNAL.fullmatch(names.stem(inner)) or names.TIMES.fullmatch(names.stem(inner))
    return has_ending(inner, TABLES) or (has_ending(inner, (".txt",)) and bool(is_numbers))


def _is_of_steps(series: Series) -> bool:
    """`arm_0.csv` and `arm_1.csv` are two tables."""
    return len(series.files) > (4 if series.name and series.counts == "steps" else 1)


def _is_camera(key: str) -> bool:
    return bool(re.search(r"image|img|rgb|colou?r|depth|cam(?!era_info)", key, re.IGNORECASE))


def _have_clocks(tables: dict[str, Table]) -> bool:
    with_signals = [table for table in tables.values() if table.columns]
    return all(any(roles.clock_owner(key) is not None for key in table.columns) for table in with_signals)


def _keys_of(inner: str, table: Table) -> dict[str, str]:
    """Joins the table's vectors, and gives each of its columns a key."""
    *folders, name = posixpath.splitext(inner)[0].split("/")
    name = re.sub(r"_(dict|data|log)$", "", name)
    is_signal, is_bare = names.SIGNAL.fullmatch(name), all(key.startswith("column_") for key in table.columns)
    table.join_vectors(name if is_signal or is_bare else "")
    data = [key for key in table.columns if not is_bookkeeping(key)]
    if names.TIMES.fullmatch(name) and not data:
        clocks = [key for key in table.columns if roles.clock_owner(key) is not None or not key]
        table.columns = {key: table.columns[key] for key in clocks}
        unit = (
            re.search(r"_[num]?s$", "".join(clocks)) if len(clocks) == 1 and not re.search(r"_[num]?s$", name) else None
        )
        return {
            key: posixpath.join(*folders, name + (unit[0] if unit else "") if len(clocks) == 1 else key)
            for key in clocks
        }
    steps = [*folders, name]
    start = next((at for at, step in enumerate(steps) if _TELLING.search(step)), len(steps))
    if data in ([""], ["value"]):
        own = posixpath.join(*steps[min(start, len(steps) - 1) :])
        return {key: own if key in data else f"{own}/{key}" for key in table.columns}
    # `states.csv` may hold the actions too.
    is_repeated = start == len(steps) - 1 and is_signal and any(map(roles.is_core, table.columns))
    return {key: posixpath.join(*steps[start:] * (not is_repeated), key).rstrip("/") for key in table.columns}
