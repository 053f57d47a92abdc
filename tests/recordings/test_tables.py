"""Tables as people save them, and pickles that must not run."""

import collections
import json
import os
import pickle
import struct

import numpy as np
import pytest

from robodata_pipelines import RobodataError
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings.formats.folders import pickles
from tests.support.folders import put
from tests.support.reading import convert

ACTION = [[0.5, 1], [1.25, 0], [-2, 1250]]


@pytest.mark.parametrize(
    "content",
    [
        "action_0,action_1\n0.5,1\n1.25,0\n-2,1250\n",
        "\ufeffArm, left;;\r\nSaved;2025\r\n\r\nTime;Action 0 (rad);ACTION_1;\r\n"
        "0;0,5;1;\r\n;;\r\n0,03;1,25;0\r\n0,07;-2;1250;\r\n",
        "frame\taction_1\taction_0\tnote\n-\trad\t[rad]\t\n0\t1\t 0.5\tsüß\n1\t0\t1.25\t\n2\t1.25E3\t-2\t\n".encode(
            "utf-16"
        ),
        ',action_x,action_y\n0,"0,5",1\n1,"1,25",0\n2,-2,1250\n',
        "action-1,action-2,note\n0.5,1,a | b\n1.25,0,a | b\n-2,1250,grasp; lift\n",
        "action_0;action_1;note\n0,5;1;Würfel greifen\n1,25;0;\n-2;1250;\n".encode("cp1252"),
        'action\n"(0.5, 1)"\n"[np.float64(1.25), np.float64(0.0)]"\n"(-2, 1250)"\n',
        'action\n"[0.5, 1]"\n[1.25 0.]\n"[-2,1250]"\n',
    ],
)
def test_a_csv_as_people_save_it(raw, content):
    put(raw / "episode_0.csv", content)
    assert convert(raw)["action"].tolist() == ACTION


@pytest.mark.parametrize(
    "content", ["0.5,1\n1.25,0\n-2,1250\n", "0,1\n0.5,1\n1.25,0\n-2,1250\n", "x;y\n0,5;1\n1,25;0\n-2;1250"]
)
def test_a_table_that_is_one_array(raw, content):
    put(raw / "episode_0/actions.csv", content)
    assert convert(raw)["action"].tolist() == ACTION


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("action_0,action_1\n0,5,1\n1,25,0\n", "columns or decimals"),
        ('action_0,action_1\n"1,250",1\n2,0\n', "'1,250' in row 1, which may have a decimal comma"),
        ("action_0;action_1\n0,5;1.250\n2;0\n", "has a point"),
        ("action_0,action_1\n0.5,1\n1.5 m,0\n", "'1.5 m' in row 2"),
        ("action_0,action_1\n0.5,1\n1.5,0\nTotal,1\n", "'Total' in row 3"),
        ("action_0,action_1\n0.5,1\n1.5,0\n2.", "no value in row 3"),
        ("action_0,action_1,action_2\n0.5,,1\n1.5,,0\n", "'action_1'. has no value in any row"),
        ("action_0,action_1,action_2\n0.5,#REF!,1\n1.5,#REF!,0\n", "'action_1'. has no value in any row"),
        ("time;action\n0;[0,5 1,5]\n1;[1,5 2,5]\n", "no plain number"),
        ("note,action_0,action_1\n,0.5,1\n,1.5,0\nAverage,1,0.5\n", "says 'Average'"),
        ('action_0,action_1,note\n0.5,1,a\n1.5,0,"\n2.5,0,b\n3.5,0,"\n4.5,0,c\n5.5,1,d\n', "quotation mark"),
        ("action_0,action_0\n0.5,1\n1.5,0\n", "two columns"),
        ("frame,action\n0,1.5\n2,3.5\n1,2.5\n", "not in their order"),
        ("time,action\n1 March 2025 10:00,1\n1 March 2025 10:01,2\n", "no date like"),
        ("time,action\n03/04/2025 10:00,1\n03/04/2025 10:01,2\n", "no plain number"),
    ],
)
def test_an_unclear_csv_is_refused(raw, text, message):
    put(raw / "episode_0.csv", text)
    with pytest.raises(RobodataError, match=message):
        convert(raw)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + json.dumps({"steps": [{"action": row} for row in ACTION]}).encode(),
        json.dumps([{"action_0": str(x).replace(".", ","), "action_1": y} for x, y in ACTION]).encode("utf-16"),
        json.dumps({"columns": ["action_0", "action_1"], "index": [0, 1, 2], "data": ACTION}),
        json.dumps([{"action_0": x, "action_1": y} for x, y in [*ACTION, ("", "")]]),
        "\n\n".join(json.dumps({"action": list(map(str, row))}) for row in ACTION),
    ],
)
def test_json_as_people_save_it(raw, content):
    put(raw / "episode_0.json", content)
    assert convert(raw)["action"].tolist() == ACTION


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_in_every_protocol(protocol):
    arrays = [
        np.arange(6, dtype=">i2").reshape(2, 3),
        np.asfortranarray(np.eye(2, 3)),
        np.array(["ab", "c"]),
        np.array([1], "M8[ms]"),
    ]
    values = collections.OrderedDict(a=arrays, b=(np.float32(1.5), b"\xff", None, "é"), c=np.array([{"d": 1}]))
    loaded = pickles.load(pickle.dumps(values, protocol), "a.pkl")
    assert all(
        np.array_equal(*pair) and pair[0].dtype == pair[1].dtype for pair in zip(loaded["a"], arrays, strict=True)
    )
    assert (loaded["b"], loaded["c"]) == ([1.5, b"\xff", None, "é"], [{"d": 1}])


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("name", ["episode_0.pkl", "episode_0.npy"])
def test_a_pickle_never_runs(raw, tmp_path, name):
    put(raw / name, {"action": np.array(ACTION), "more": Calls(os.mkdir, (str(tmp_path / "made"),))})
    output = convert(raw)
    assert (output["action"].tolist(), (tmp_path / "made").exists()) == (ACTION, False)
    assert "'more' is left out: it holds a posix.mkdir" in output.remarks


def repeated(levels):
    value = [0] * 1000
    for _ in range(levels):
        value = [value] * 1000
    return pickle.dumps(value)


def array_with(shape, dtype, content):
    make, arguments, _ = np.zeros(1).__reduce__()
    return pickle.dumps(Calls(make, arguments, (1, shape, np.dtype(dtype), False, content)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (array_with((10**12,), "f8", b"12345678"), "lacks its bytes"),
        (array_with((1,), "O", b"12345678"), "lacks its values"),
        (array_with((-1,), "f8", b""), "no valid shape"),
        (b"]" * 100 + b"a" * 99 + b".", "nesting"),
        (b"]q\0h\0a.", "nesting"),
        (repeated(3), "times its own size"),
        (b"]r" + struct.pack("<I", 2**31) + b".", "LONG_BINPUT"),
    ],
    ids=range(7),
)
def test_a_pickle_past_a_limit_is_refused(content, message):
    with pytest.raises((ValueError, BadEpisodeError), match=message):
        pickles.load(content, "a.pkl")


@pytest.mark.parametrize("name", ["episode_0.npz", "episode_0/action.npy"])
def test_a_large_array_is_read_in_parts(raw, name):
    action = np.random.default_rng(0).integers(0, 9, (1200, 500)).astype(np.float64)
    put(raw / name, {"action": action} if name.endswith("npz") else action)
    assert np.array_equal(convert(raw)["action"], action)


def test_arrays_that_were_saved_one_after_another_are_refused(raw):
    put(raw / "episode_0/action.npy", np.array(ACTION))
    with (raw / "episode_0/action.npy").open("ab") as file:
        np.save(file, ACTION)
    with pytest.raises(RobodataError, match="several arrays"):
        convert(raw)


@pytest.mark.parametrize("numbers", [range(1, 11), range(5, 15)])
def test_steps_under_their_numbers(raw, numbers):
    put(raw / "episode_0.json", {str(n): {"action": [n, 0.5]} for n in sorted(numbers, key=str)})
    assert convert(raw)["action"].tolist() == [[n, 0.5] for n in numbers]
