"""One episode's files as a tree of arrays."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, permutations
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.formats.container import MEMBERS, Container, Stored, Tree, plain, reading
from robodata_pipelines.recordings.formats.folders import delimited, names, recorders
from robodata_pipelines.recordings.formats.folders.columns import CLOCK, Column, Table, is_bookkeeping
from robodata_pipelines.recordings.formats.folders.documents import OnDisk, Unusable
from robodata_pipelines.recordings.formats.folders.files import AGAIN, EpisodeFiles
from robodata_pipelines.recordings.formats.folders.keys import keys_in
from robodata_pipelines.recordings.formats.folders.names import PICTURES, VIDEOS, has_ending, is_table
from robodata_pipelines.recordings.formats.folders.series import Series, series_in, skips
from robodata_pipelines.recordings.model import NotARecordingError, UnfinishedError, Video

MAX_NOTE_BYTES = 64 << 10
_MOST_JOINTS = 64
_CAMERA = re.compile(r"image|img|rgb|colou?r|depth|cam(?!era_info)", re.IGNORECASE)
_NO_CAMERA_NAME = ("videos", "video", "recordings", "mp4", "rgb", "color", "data")


class FolderContainer(Container):
    """Reads its tables when it is first asked. Pictures and large arrays stay in their files until they are needed."""

    name, known_as = "folder", "folders of pictures and tables"
    has_only_flat_layouts = True
    more_sidecars = ("../metadata.yaml",)

    @staticmethod
    def sidecar(path: str, content: bytes, recording: str) -> Any:
        is_yaml = path.endswith(".yaml")
        return recorders.yaml_note(content, recording) if is_yaml else Container.sidecar(path, content, recording)

    def _open_file(self) -> None:
        self._opened, self._tree = ExitStack(), Tree()
        self._path, *self._members = self.file.split(MEMBERS)
        self._tables: dict[str, Table] = {}
        self._with_signals: list[Table] = []
        self._columns: dict[str, Column] = {}
        self._notes: dict[str, Any] = {}

    def close(self) -> None:
        self._opened.close()

    def tree(self) -> Tree:
        if self._arrays or self._tree.faults:
            return self._tree
        if reasons := "".join(f"; '{key}': {reason}" for key, reason in list(self._tree.skipped.items())[:3]):
            raise BadEpisodeError(f"it holds no arrays with rows{reasons}. Store dicts, lists and numpy arrays")
        if has_ending(self._path, (".json",)):
            raise NotARecordingError("it holds no steps")
        raise UnfinishedError(f"it has no table with a row for each step. {AGAIN}")

    def _stored(self, path: str) -> Stored:
        return Stored(self.file, path, self._arrays[path].shape, self._arrays[path].dtype).checked()

    def _slice(self, path: str, start: int, stop: int) -> Array:
        column = self._arrays[path]
        return column.rows(start, stop) if isinstance(column, OnDisk) else column[start:stop]

    @cached_property
    def _arrays(self) -> dict[str, Array | OnDisk]:
        tree, arrays = self._tree, dict[str, Array | OnDisk]()
        with reading("the folder"):
            self._files = EpisodeFiles(self.folder, self._path, self._members)
            self._read_tables(self._find_videos())
            self._check_counters()
            self._add_pictures()
            self._add_notes()
        renamed = recorders.keys_for(self._columns)
        for key, column in ((renamed.get(key, key), column) for key, column in self._columns.items()):
            if key and not isinstance(column, Unusable):
                arrays[key] = column
                tree.add(key, Stored(self.file, key, column.shape, column.dtype).checked)
            elif key and isinstance(column, Unusable):
                if column.is_damage and (roles.is_signal(key) or is_bookkeeping(key) or _CAMERA.search(key)):
                    tree.faults[key] = BadEpisodeError(f"'{key}' {column.reason}. Mend it, or `drop` it")
                else:
                    tree.skipped[key] = f"it {column.reason}"
        signals = {key: len(array.shape) for key, array in arrays.items() if roles.is_core_signal(key)}
        if signals and min(signals.values()) > 2:
            remedy = "Store each in a file of its own, and name those files with `episodes: {folders: GLOB}`"
            raise BadEpisodeError(f"each row of '{min(signals)}' is a table, so its rows seem to be episodes. {remedy}")
        if self._is_one_step(arrays):
            remedy = "Name the folders that hold the steps with `episodes: {folders: GLOB}`"
            raise BadEpisodeError(f"its state and action are each one vector, so it seems to be one step. {remedy}")
        # A video without a name is the camera if there is no other. Otherwise it is a preview.
        has_others = len(tree.videos) > 1 or any(_shows_pictures(key, array) for key, array in arrays.items())
        length = length if isinstance(length := self._notes.get("video_length"), int) else 0
        tree.videos = [replace(each, length=length) for each in tree.videos if each.camera != "video" or not has_others]
        tree.videos = [replace(each, lacks_rows=any(map(skips, self._counters))) for each in tree.videos]
        tree.attrs[""], tree.linked = recorders.notes_from(self._notes) | self._notes, sorted(self._files.elsewhere)
        tree.convention = recorders.convention_for(arrays)
        return arrays

    def _is_one_step(self, arrays: dict[str, Array | OnDisk]) -> bool:
        """A robot with one joint looks the same, unless a name, a table of rows or a camera shows the episode."""
        signals = [array for key, array in arrays.items() if roles.is_core_signal(key)]
        has_rows = any(has_ending(place, (".csv", ".tsv", ".parquet", ".jsonl")) for place in self._tables)
        has_camera = self._tree.videos or any(_shows_pictures(key, array) for key, array in arrays.items())
        is_named = names.EPISODE.search(posixpath.basename(self._path))
        are_vectors = bool(signals) and all(len(array.shape) == 1 and len(array) <= _MOST_JOINTS for array in signals)
        return are_vectors and not (has_rows or has_camera or is_named)

    @contextmanager
    def _blaming(self, key: str) -> Iterator[None]:
        """What cannot be read costs the episode, unless `drop` names it."""
        try:
            yield
        except BadEpisodeError as error:
            self._tree.faults[key] = error

    def _find_videos(self) -> set[str]:
        """Returns the files of times that are only theirs."""
        paths, used = self._files.paths, set[str]()
        for place in (place for place in paths if has_ending(place, VIDEOS) and "depth" in names.stem(place).lower()):
            self._tree.skipped[place] = "it is depth that is packed into a video, in a way that only its recorder knows"
        videos = [place for place in paths if has_ending(place, VIDEOS) and place not in self._tree.skipped]
        timed = (names.TIMES.fullmatch(names.stem(place)) for place in paths if videos and is_table(place))
        owners = {place: named[1] for place, named in zip(filter(is_table, paths), timed, strict=False) if named}
        counts = Counter(map(posixpath.dirname, videos))
        for place in videos:
            folder = posixpath.dirname(place)
            fitting = names.stem(place), *[""] * (counts[folder] == 1)
            times = [file for file, owner in owners.items() if posixpath.dirname(file) == folder and owner in fitting]
            used |= {file for file in times if folder or owners[file]}
            words = [word for word in posixpath.splitext(place)[0].split("/") if word.lower() not in _NO_CAMERA_NAME]
            self._tree.videos.append(Video("_".join(words) or "video", paths[place], (*map(paths.__getitem__, times),)))
        return used

    def _read_tables(self, times_of_videos: set[str]) -> None:
        places = [place for place in self._files.paths if is_table(place) and place not in times_of_videos]
        # `arm_0.csv` and `arm_1.csv` are two tables.
        series = [each for each in series_in(places) if each.files[4 if each.name and not each.is_dated else 1 :]]
        in_series = {place for each in series for place in each.files}
        for place in (place for place in places if place not in in_series):
            with self._blaming(place):
                self._tables[place] = self._table(place)
        for each in series:
            with self._blaming(key := each.key or "data"):
                self._tables[f"{key}.steps"] = self._table_of_steps(each, series)
        found, repeats = keys_in(self._tables)
        self._tree.faults |= repeats
        for key, (table, name) in found.items():
            if isinstance(column := table.columns[name], Unusable) and column.is_damage:
                column = replace(column, reason=f"in {table.name} {column.reason}")
            self._columns[key] = column
            self._with_signals += [table] * (roles.is_signal(key) and table not in self._with_signals)
            self._tree.attrs |= {key: {"names": table.labels[name]}} if name in table.labels else {}
        for table in self._tables.values():
            self._notes = table.notes | self._notes
        self._tree.is_paired_by_time = self._have_clocks and any(table.is_dated for table in self._tables.values())

    def _check_counters(self) -> None:
        """Without clocks, a row that only one table skips would shift its later ones."""
        counted = {table.name: counters[0] for table in self._with_signals if (counters := _counters_in(table.columns))}
        gaps = {name: [later - earlier for earlier, later in pairwise(numbers)] for name, numbers in counted.items()}
        for name, other in permutations(() if self._have_clocks else gaps, 2):
            if skips(counted[name]) and any(
                ours > theirs for ours, theirs in zip(gaps[name], gaps[other], strict=False)
            ):
                raise BadEpisodeError(
                    f"{name} skips a step that {other} has, so its later rows would be out of step. {AGAIN}"
                )

    def _table(self, place: str) -> Table:
        path = self._files.paths[place]
        try:
            document = self._files.document(place, self._opened)
        except UnfinishedError:
            if not names.is_note(path) or path == self._path:
                raise
            self._tree.skipped[place], document = "it cannot be read as a note", {}
        (table := Table(posixpath.basename(path))).add("", document)
        if names.is_note(path) and isinstance(document, dict) and not any(map(roles.is_signal, table.columns)):
            return Table(table.name, notes=table.notes | document)
        return self._with_named_files(table, path)

    def _table_of_steps(self, series: Series, others: list[Series]) -> Table:
        if fault := series.fault(() if series.is_dated else self._lengths(), others):
            raise UnfinishedError(f"{fault}. {AGAIN}")
        table = Table(series.span)
        table.add_steps("", list(map(self._files.step, series.files)))
        if series.is_dated:
            table.add_clock("", series.numbers)
        return self._with_named_files(table, self._files.paths[series.files[0]])

    def _with_named_files(self, table: Table, path: str) -> Table:
        """A column that names pictures becomes those. One that names videos adds them."""
        for key, column in list(table.columns.items()):
            is_text = isinstance(column, np.ndarray) and column.ndim == 1 and isinstance(column[0], str)
            texts = column.tolist() if is_text and isinstance(column, np.ndarray) else []
            if texts and all(has_ending(text, (*VIDEOS, ".pt")) for text in texts):
                del table.columns[key]
                videos = [text for text in dict.fromkeys(texts) if has_ending(text, VIDEOS)]
                known = {video.path for video in self._tree.videos}
                files = enumerate(self._named(videos, table, path))
                self._tree.videos += [Video(str(number), file, ()) for number, file in files if file not in known]
            elif 2 * sum(has_ending(text, PICTURES) for text in texts) > len(texts):
                del table.columns[key]
                key = re.sub(r"[_. ]?(file_?name|file|path|name)s?$", "", key, flags=re.I).rstrip("/") or "image"
                # A bare name may be that of a picture in each camera's folder.
                homes = self._files.homes_of(texts)
                cameras = sorted(homes if key == "image" else homes & {key}) if len(homes) > 1 else []
                for camera in cameras or [""]:
                    with self._blaming(camera or key):
                        named = self._named([posixpath.join(camera, text) for text in texts], table, path)
                        table.columns[camera or key] = self._files.pictures(named)
        return table

    def _named(self, texts: list[str], table: Table, path: str) -> list[str]:
        files = [self._files.named_by(text, path) for text in texts]
        if "" in files:
            row = files.index("")
            raise UnfinishedError(
                f"the file '{texts[row]}' is missing, which {table.name} names in row {row + 1}. {AGAIN}"
            )
        return files

    def _lengths(self) -> set[int]:
        columns = (column for table in self._tables.values() for column in table.columns.values())
        return {len(column) for column in columns if not isinstance(column, Unusable)}

    @property
    def _have_clocks(self) -> bool:
        tables = self._with_signals or [table for table in self._tables.values() if table.columns]
        return all(any(roles.clock_owner(key) is not None for key in table.columns) for table in tables)

    @cached_property
    def _counters(self) -> list[list[int]]:
        return _counters_in(self._columns)

    def _add_pictures(self) -> None:
        """Where a table names some pictures of a series, the others are left over."""
        paths = self._files.paths
        series = series_in(place for place in paths if self._columns and has_ending(place, PICTURES))
        series = [
            each for each in series if each.files[1:] and self._files.named.isdisjoint(map(paths.get, each.files))
        ]
        for each in series:
            key = each.key or "image"
            key = key if key not in self._columns else f"{key}_{each.files[0].rpartition('.')[2]}"
            is_timed = each.is_dated and self._have_clocks
            with self._blaming(key):
                places = None if is_timed else each.listed_in(self._counters)
                if not places and (fault := each.fault(() if is_timed else self._lengths(), series)):
                    raise UnfinishedError(f"{fault}, so the later pictures would be out of step. {AGAIN}")
                self._columns[key] = self._files.pictures([paths[place] for place in places or each.files])
                if is_timed and not any(roles.clock_owner(other) == key for other in self._columns):
                    self._columns[f"{key}/{CLOCK}"] = np.array(each.numbers, np.int64)
                self._tree.is_paired_by_time |= is_timed

    def _add_notes(self) -> None:
        """A small text is a note under its file's name, as `lang.txt` is."""
        for place, path in self._files.paths.items():
            is_note = has_ending(place, (".txt", ".yaml", ".yml")) and not is_table(place)
            try:
                if is_note and self._files.entries[path].size <= MAX_NOTE_BYTES:
                    content = self._files.content(place)
                    if has_ending(place, (".txt",)):
                        line = delimited.text_of(content).strip().partition("\n")[0]
                        self._notes.setdefault(names.stem(place), plain(line.strip()))
                    else:
                        self._notes = recorders.yaml_note(content, "") | self._notes
            except (ValueError, RecursionError):
                self._tree.skipped[place] = "it cannot be read as a note"


def _counters_in(columns: dict[str, Column]) -> list[list[int]]:
    arrays = (each for key, each in columns.items() if is_bookkeeping(key) and isinstance(each, np.ndarray))
    return [array.tolist() for array in arrays if array.dtype.kind in "iu" and array.ndim == 1]


def _shows_pictures(key: str, array: Array | OnDisk) -> bool:
    return bool(_CAMERA.search(key) and len(array.shape) == 4) or (isinstance(array, OnDisk) and array.dtype == object)
