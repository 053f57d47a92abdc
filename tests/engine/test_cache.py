"""A table of the cache gives back what was put, or nothing."""

from typing import NamedTuple

import pytest

from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.storage.places import locate
from tests.support.reading import flip_byte


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("robodata_pipelines.engine.cache._GROUP_ROWS", 3)
    table = Cache(locate(tmp_path)).table("squares", int)
    for number in range(8):
        table.put(str(number), number**2)
    table.save(table)
    return Cache(locate(tmp_path))


def stored(cache):
    table = cache.table("squares", int)
    return {key: table.get(key) for key in table}


def test_saving_keeps_the_keys_that_are_asked_for(cache):
    table = cache.table("squares", int)
    table.put("4", -1)
    table.put("9", 81)
    table.save("0245679")
    assert stored(cache) == {"0": 0, "2": 4, "4": -1, "5": 25, "6": 36, "7": 49, "9": 81}


@pytest.mark.parametrize("at", [0.01, 0.5, 0.999])
def test_a_damaged_table_is_empty(cache, tmp_path, at):
    flip_byte(tmp_path / "squares.table", at)
    assert stored(cache) == {}


def test_another_releases_table_is_empty(cache, monkeypatch):
    monkeypatch.setattr("robodata_pipelines.engine.cache.release", lambda: "another")
    assert stored(cache) == {}


class Square(NamedTuple):
    subject: str
    number: int

    def __call__(self):
        return self.number**2


def test_a_result_replaces_the_earlier_one_of_its_subject(tmp_path):
    cache, ran = Cache(locate(tmp_path)), []

    def run(*squares):
        tasks = {str(square): square for square in squares}
        return [*cache.run("squares", int, tasks, lambda some: ran.extend(some) or [task() for task in some]).values()]

    assert run(Square("a", 1), Square("b", 2)) == [1, 4]
    assert [run(Square("a", number)) for number in (3, 4)] == [[9], [16]]
    assert (run(Square("b", 2)), len(ran), sorted(stored(cache).values())) == ([4], 4, [4, 16])
