"""RLDS: its encodings, damage, splits and conventions."""

import json
import shutil

import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.recordings.formats.rlds import example, steps
from robodata_pipelines.storage.location import LocalLocation
from tests.support.reading import Output, convert, crop, merge
from tests.support.recordings import add_aloha, age, aloha_arrays, ids, number_in, paint, vectors
from tests.support.rlds import CAMERA, As, droid, episode, record, serialized, write_rlds
from tests.support.servers import PROJECT

STATE = "observation.state"


def holds(output, *numbers):
    return output.holds([(number, 4) for number in numbers], CAMERA)


def verified(output, source):
    return "source" in robodata.verify(output.root, source=source, workers=0).checks


def test_every_encoding(raw, monkeypatch):
    monkeypatch.setattr(example, "_PIECE", 7)
    rng = np.random.default_rng(0)
    plain = {
        "wide": rng.integers(-(2**63), 2**63, (4, 5)),
        "unsigned": rng.integers(0, 2**64, (4, 2), np.uint64),
        "small": rng.integers(-128, 128, (4, 2, 3), np.int8),
        "switch": np.array([True, False, False, True]),
    }
    packed = {
        "exact": As("bytes", 1.7e9 + rng.random((4, 2))),
        "zeros": As("bytes", np.zeros((4, 3), np.int16)),
        "tactile": As("zlib", rng.integers(-9, 9, (4, 4, 4), np.int16)),
        "one_unknown": As("zlib", rng.random((4, 2, 3)), (-1, 3)),
        "listed_unknown": As("none", rng.integers(9, size=(4, 2, 3)), (-1, 3)),
        "two_unknown": As("zlib", rng.random((4, 2, 5), np.float32), (-1, -1)),
        "fingers": As("sequence", rng.random((4, 2, 3), np.float32)),
        "depth": As("png", rng.random((4, 16, 24, 1), np.float32)),
        "wrist_depth": As("png", rng.integers(0, 2**16, (4, 16, 24, 1), np.uint16)),
    }
    uneven = {
        "contacts": As("sequence", [np.ones((count, 3), np.float32) for count in (0, 1, 2, 1)]),
        "hits": As("zlib", [np.ones((count, 3)) for count in (2, 1, 2, 1)], (-1, 3)),
        "boxes": As("bytes", [np.ones(shape) for shape in ((2, 3), (3, 2)) * 2], (-1, -1)),
    }
    spelled = np.tile(np.frombuffer("Pousse le carré".encode().ljust(512, b"\0"), np.uint8), (4, 1)).astype(np.int32)
    others = {"narrowed": rng.random((4, 2)), "instruction": spelled, "image": As("png", paint(ids(0, 4)), (-1, -1, 3))}
    changes = {f"observation/{key}": value for key, value in (plain | packed | uneven | others).items()}
    noted = {"/episode_metadata/operator": "Zoë", "/episode_metadata/id": 7, "/aspects/feasible": True, "/pose": [1, 2]}
    write_rlds(raw, train=[[episode(0, **changes, **noted, language_instruction=None)]])
    output = convert(raw)
    assert holds(output, 0)
    for key, values in (plain | {key: value.rows for key, value in packed.items()}).items():
        found = output[f"observation.{key}".replace("wrist_depth", "depth.wrist")]
        assert np.array_equal(found.reshape(values.shape), values), key
        assert found.dtype == values.dtype or "depth" in key
    assert np.array_equal(output["observation.narrowed"], np.float32(others["narrowed"]))
    assert output.tasks == ["Pousse le carré"] * 4
    assert "'observation/boxes', 'observation/contacts', 'observation/hits' is left out: its size" in output.remarks
    assert "'pose' is left out" in output.remarks
    attributes = {"file_path": "take_0.npy", "operator": "Zoë", "id": 7, "aspects/feasible": True, "split": "train"}
    assert robodata.inspect(raw, workers=0).episodes[0].attributes == attributes
    assert verified(output, raw)


def test_the_samples(samples, tmp_path):
    source, n = samples / "rlds-encodings/encodings", np.arange(18)
    output = convert(source, tmp_path / "encodings", fps=10)
    assert output.lengths == [5, 6, 7]
    expected = {"action": n, STATE: n / 2, "observation.clock": 1.7e9 + n / 10, "observation.tactile": -n}
    for name, values in (expected | {"observation.depth": 0.5 + n / 64, "observation.depth.wrist": 40000 + n}).items():
        assert (output[name].reshape(18, -1) == values[:, None]).all(), name
    assert verified(output, source)
    source = samples / "rlds-bridge/bridge_dataset/1.0.0"
    output = convert(source, tmp_path / "bridge", fps=5)
    assert (output.lengths, output[STATE].shape, output["action"].shape) == ([10] * 25, (250, 7), (250, 7))
    assert [output.features[f"{CAMERA}_{n}"]["shape"] for n in range(4)] == [[64, 64, 3]] * 4
    assert "camera_changed" not in [finding.kind for finding in output.result.findings]
    assert verified(output, source)


def flip(at):
    return lambda content: content[:at] + bytes([content[at] ^ 0x55]) + content[at:][1:]


def garble(old, new):
    return lambda content: content.replace(old, new, 1)


@pytest.mark.parametrize(
    "damage",
    [
        *map(flip, (0, 6, 9, 12, 13, 60, 900, -1)),
        garble(b"Task 1.", b"\xffask 1."),
        garble(b"steps/is_first", b"steps/is_firsT"),
        garble(b"take_1", b"take_X"),
        lambda content: content[:500] + content[600:],
        lambda content: bytes(len(content)),
        lambda content: record(b"no protobuf"),
        lambda content: record(b""),
    ],
)
def test_a_damaged_record_costs_only_its_episode(damage, raw, out):
    (shard,) = write_rlds(raw, train=[[episode(number) for number in range(3)]])
    whole, records = shard.read_bytes(), [record(serialized(episode(number))[1]) for number in range(3)]
    shard.write_bytes(records[0] + damage(records[1]) + records[2])
    output = convert(raw, out)
    assert holds(output, 0, 2)
    assert [each.source for each in output.result.rejected] == [f"1.0.0/{shard.name}:1"]
    assert {"extra.is_first", "extra.language_instruction"} <= output.features.keys()
    shard.write_bytes(whole)
    output = convert(raw, out)
    assert holds(output, 0, 2, 1)
    assert [(change.change, change.source[-2:]) for change in output.result.changes] == [("add", ":1")]


@pytest.mark.parametrize(
    ("zeroed", "size", "kept"), [((1, 3), 5, [0, 3, 4]), ((0, 1), 3.5, [1, 2]), ((0, 0), 2, [0, 1])]
)
def test_records_keep_their_numbers_when_several_are_lost(zeroed, size, kept, raw):
    (shard,) = write_rlds(raw, train=[[episode(number) for number in range(5)]])
    ends = np.cumsum([0, *(len(record(serialized(episode(number))[1])) for number in range(5))])
    content = np.frombuffer(shard.read_bytes(), np.uint8).copy()
    content[ends[zeroed[0]] : ends[zeroed[1]]] = 0
    shard.write_bytes(content[: int(np.interp(size, range(6), ends))])
    found = robodata.inspect(raw, workers=0)
    assert [(each.source[-1], each.task) for each in found.episodes] == [(str(n), f"Task {n}.") for n in kept]
    assert [int(each.source[-1]) for each in found.rejected] == sorted({*range(5)} - {*kept})


def test_a_published_episode_outlives_damage_and_verify_finds_that(raw):
    (shard,) = write_rlds(raw, train=[[episode(0), episode(1)]])
    convert(raw)
    shard.write_bytes(flip(-900)(shard.read_bytes()))
    output = convert(raw)
    assert holds(output, 0, 1)
    assert "checksum" in output.result.rejected[0].reason
    with pytest.raises(RobodataError, match="checksum does not match"):
        verified(output, raw)


def test_a_wrong_checksum_is_not_blamed_on_the_array_that_is_read_first(raw):
    (shard,) = write_rlds(raw, train=[[episode(n, **{"action": None, "observation/state": None}) for n in range(2)]])
    shard.write_bytes(flip(-1)(shard.read_bytes()))
    output = convert(raw)
    assert (output.lengths, output["extra.is_first"].tolist()) == ([4], [True, False, False, False])


def test_absent_shards_are_an_append(raw, tmp_path, encodings):
    shards = write_rlds(raw, train=[[episode(0), episode(1)], [episode(2)], [episode(3)]], val=[[episode(4)]] * 2)
    later = shards[0].rename(tmp_path / "later")
    shards[-1].unlink()
    output = convert(raw)
    assert holds(output, 2, 3)
    assert f"1 of 3 shards is absent: 1.0.0/{shards[0].name}." in output.remarks
    assert "1 of 3 shards is absent" in convert(raw).remarks
    later.rename(shards[0])
    output = convert(raw)
    assert holds(output, 2, 3, 0, 1)
    assert ([change.change for change in output.result.changes], len(encodings)) == (["add"] * 2, 4)
    assert "absent" not in output.remarks


def test_a_shard_that_is_still_being_fetched_waits(raw):
    shards = write_rlds(raw, train=[[episode(0)], [episode(1)]])
    age(raw)
    shards[1].write_bytes(shards[1].read_bytes()[:-100])
    output = convert(raw, settle_seconds=60)
    assert holds(output, 0)
    assert (output.result.rejected, len(output.result.waiting)) == ([], 1)


def test_splits(raw, tmp_path):
    shards = write_rlds(raw, train=[[episode(0)]], val=[[episode(1)]], test=[[episode(2)]])
    shards[2].write_bytes(b"damaged")
    output = convert(raw, settings={"strict": True})
    assert holds(output, 0)
    assert (
        f"{shards[1].name}: The split 'val' is left out. To take it too, set `where: {{split: [train, val]}}`"
        in output.remarks
    )
    assert "settings leave out" not in output.remarks
    assert robodata.ReplayBuffer.open(raw)["action"][:, 0].tolist() == ids(0, 4).tolist()
    assert holds(convert(raw, settings={"where": {"split": ["train", "val"]}}), 0, 1)
    assert holds(convert(raw, settings={"where": {"Split": "VAL"}}), 1)
    shards[0].unlink()
    with pytest.raises(RobodataError, match=r"where: \{split: \[train, val\]\}"):
        convert(raw, tmp_path / "other")


def test_the_folder_above_the_version_or_one_shard(raw, tmp_path):
    shards = write_rlds(raw, train=[[episode(n, language_instruction=[""] * 4)] for n in range(2)])
    output = convert(raw / "1.0.0", tmp_path / "version")
    assert holds(output, 0, 1)
    assert (output.tasks[0], output.result.repo_id) == ("raw", "local/raw")
    output = convert(shards[1], tmp_path / "shard")
    assert holds(output, 1)
    assert "absent" not in output.remarks
    shutil.copytree(raw / "1.0.0", raw / "1.0.1")
    with pytest.raises(RobodataError, match=r"several versions of one dataset \(1.0.0, 1.0.1\)"):
        convert(raw)


def test_an_edit_of_the_description_is_seen(raw):
    write_rlds(raw, train=[[episode(0, grip=As("bytes", np.full((4, 2), 200, np.uint8)))]])
    assert convert(raw)["observation.grip"].max() == 200
    file = raw / "1.0.0/features.json"
    file.write_text(file.read_text().replace('"uint8", "encoding": "bytes"', '"int8", "encoding": "bytes"'))
    assert convert(raw)["observation.grip"].max() == -56


def test_a_dataset_of_an_older_release_gains_no_shard_until_force(tmp_path):
    lab = shutil.copytree(PROJECT / "tests/stored/format-2", tmp_path / "lab")
    for number in range(8):
        add_aloha(lab / "raw", number, 5 + number % 3)
    steps = {key: As("png", rows) if rows.ndim > 2 else rows for key, rows in aloha_arrays(9, 6).items()}
    write_rlds(lab / "raw", train=[[steps]])
    output = convert(lab / "raw", lab / "arm", task="Pick.")
    assert (len(output.lengths), "published without reading 1.0.0/lab-train" in output.remarks) == (7, True)
    assert convert(lab / "raw", lab / "arm", force=True).takes[-1] == (9, 0)


def nested(_):
    node = {"text": {}}
    for _ in range(40):
        node = {"featuresDict": {"features": {"a": node}}}
    return json.dumps(node)


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("features.json", None, "there is no features.json beside it"),
        ("dataset_info.json", None, "there is no dataset_info.json beside it"),
        ("features.json", lambda text: text[:-9], "features.json cannot be read"),
        ("features.json", lambda _: "[" * 100_000, "features.json cannot be read"),
        ("features.json", nested, "nested beyond the limit of 32"),
        ("features.json", lambda text: text.replace('"4"', '"5"'), "does not hold 4 rows of the declared type"),
        ("features.json", lambda text: text.replace('"4"', '"4000000000"'), "beyond the limit of 64 MiB"),
        ("features.json", lambda text: text.replace('"action"', '"other"'), "lacks 'steps/other'"),
        ("features.json", lambda text: text.replace('"steps"', '"rows"'), "it is not RLDS"),
        ("dataset_info.json", lambda text: text.replace('"lab"', '"other"'), "lists no such shard"),
        ("dataset_info.json", lambda text: text.replace('["1"]', '["1000000000"]'), "limit of 100,000"),
    ],
)
def test_a_bad_description(file, edit, message, raw):
    write_rlds(raw, train=[[episode(0)]])
    file = raw / "1.0.0" / file
    file.write_text(edit(file.read_text())) if edit else file.unlink()
    with pytest.raises(RobodataError, match=message):
        convert(raw)


def test_a_value_that_unpacks_beyond_the_limit(raw, monkeypatch):
    monkeypatch.setattr(steps, "MAX_VALUE_BYTES", 1 << 20)
    rows = [np.zeros(2, np.uint8)] * 3
    write_rlds(raw, train=[[episode(0, grip=As("zlib", [*rows, np.zeros(2 << 20, np.uint8)]))]])
    with pytest.raises(RobodataError, match="one step of 'grip' is beyond the limit of 1 MiB"):
        convert(raw, settings={"rename": {"grip": "observation.grip"}})


def joined(episodes, *keys):
    return np.float32(np.vstack([np.hstack([np.reshape(each[key], (4, -1)) for key in keys]) for each in episodes]))


def test_droid(raw, tmp_path):
    cases = [("success", ("First.", "Second.", "Third.")), ("failure", ("", "", "Third.")), ("success", ("", "", ""))]
    episodes = [droid(number, 4, [paint(ids(number, 4))] * 3, *case) for number, case in enumerate(cases)]
    write_rlds(raw, "r2d2_faceblur", train=[episodes])
    with pytest.raises(RobodataError, match=r"never guessed\. DROID is recorded at 15 fps\. Add `fps: 15`"):
        convert(raw, fps=None)
    assert robodata.inspect(raw, workers=0).layout == "RLDS, by the conventions of DROID"
    output = convert(raw)
    for name, group in ((STATE, "observation"), ("action", "action_dict")):
        assert np.array_equal(output[name], joined(episodes, f"{group}/joint_position", f"{group}/gripper_position"))
    assert output.tasks[::4] == ["First.", "Third.", "raw"]
    assert np.flatnonzero(output["next.success"]).tolist() == [3, 11]
    assert verified(output, raw)
    keys = {key: getattr(rows, "rows", rows)[0] for key, rows in episodes[0].items() if key.startswith("observation/")}
    assert np.array_equal(robodata.Preprocessor(output.root)(keys)[STATE], output[STATE][0].astype(np.float32))
    settings = {"features": {"action": {"from": "action"}}, "task": {"from": "language_instruction_2"}}
    output = convert(raw, tmp_path / "own", settings | {"only_successful": True, "exclude": 2})
    assert np.array_equal(output["action"], joined(episodes[:1], "action"))
    assert output.tasks == ["Second."] * 4


@pytest.mark.parametrize(
    ("name", "convention", "state", "action"),
    [
        ("bridge_dataset", "Bridge", ["state"], None),
        ("liber_o10", "LIBERO", ["state"], None),
        ("bridge", "Bridge in Open X", ["state"], "open_gripper"),
        ("fractal20220817_data", "RT-1", ["base_pose_tool_reached", "gripper_closed"], "gripper_closedness_action"),
    ],
)
def test_other_conventions(name, convention, state, action, raw, tmp_path):
    state, keys = [f"observation/{key}" for key in state], ["action"]
    changes = {key: vectors(0, 4, 7, seed) for seed, key in enumerate(("observation/joint_state", *state))}
    changes["observation/natural_language_embedding"] = vectors(0, 4, 512)
    if action:
        keys = ["action/world_vector", "action/rotation_delta", f"action/{action}"]
        changes |= {key: vectors(0, 4, 3, seed) for seed, key in enumerate((*keys, "action/terminate_episode"))}
        changes |= {keys[2]: np.arange(4) > 1, "action": None, "language_instruction": None}
        changes["observation/natural_language_instruction"] = ["Task 0."] * 4
    write_rlds(raw, name, train=[episodes := [episode(0, **changes)]])
    assert robodata.inspect(raw, workers=0).layout == f"RLDS, by the conventions of {convention}"
    output = convert(raw)
    assert np.array_equal(output[STATE], joined(episodes, *state))
    assert np.array_equal(output["action"], joined(episodes, *keys))
    assert (output.tasks[0], [name for name in output.features if "embedding" in name]) == ("Task 0.", [])
    settings = {"rename": {"observation/natural_language_embedding": "extra.embedding"}}
    assert convert(raw, tmp_path / "own", settings)["extra.embedding"].shape == (4, 512)


@pytest.mark.parametrize(
    ("name", "size", "order", "is_exchanged"),
    [
        ("utaustin_mutex", 32, None, True),
        ("utaustin_mutex", 32, "rgb", False),
        ("stanford_hydra_dataset_converted_externally_to_rlds", 256, None, False),
        ("lab", 32, None, False),
    ],
)
def test_cameras_that_were_stored_as_bgr(name, size, order, is_exchanged, raw):
    pictures = As("jpeg", np.full((4, size, size, 3), (200, 100, 20), np.uint8))
    write_rlds(raw, name, train=[[episode(0, **{"observation/image": pictures})]])
    output = convert(raw, settings={"cameras": {"image": {"color_order": order}}} if order else None)
    assert np.allclose(output[CAMERA], (20, 100, 200) if is_exchanged else (200, 100, 20), atol=6)


def test_reviews_archiving_and_crops(raw):
    shards = write_rlds(raw, train=[[episode(0), episode(1)], [episode(2), episode(3)]])
    (raw / "dataset.yaml").write_text("keep_missing: true")
    (raw / "review.yaml").write_text(f"- {{source: '1.0.0/{shards[1].name}:0', decision: drop}}")
    assert holds(convert(raw), 0, 1, 3)
    shards[0].unlink()
    output = convert(raw)
    assert holds(output, 0, 1, 3)
    assert holds(crop(output.root, settings={"crop": {"crop_params": {"image": [0, 0, 32, 48]}}}), 0, 1, 3)


def test_a_merge_keeps_its_sides_as_shards_come(raw, tmp_path):
    shards = write_rlds(raw, train=[[episode(n) for n in range(start, start + 5)] for start in (0, 5)])
    later, sides = shards[0].rename(tmp_path / "later"), []
    for _ in range(2):
        merge([raw], tmp_path / "set", {"holdout": 0.4})
        sides.append(
            [{number_in(each) // 1000 for each in Output(tmp_path / name)[CAMERA]} for name in ("set", "set_val")]
        )
        shutil.copy(later, shards[0])
    assert all(before < after for before, after in zip(*sides, strict=True))
    assert sorted([*sides[1][0], *sides[1][1]]) == list(range(10))


@pytest.mark.parametrize("settings", [{}, {"trim": True, "keep_missing": True}])
def test_a_shard_is_read_about_once(settings, raw, monkeypatch):
    monkeypatch.setattr("robodata_pipelines.engine.making._DIVIDED_PIXELS", 0)
    noise = As("png", np.random.default_rng(0).integers(0, 255, (20, 128, 192, 3), np.uint8))
    moving = np.float32(np.arange(80).reshape(20, 4))
    changes = {"observation/wrist_image": noise, "action": moving}
    (shard,) = write_rlds(raw, train=[[episode(number, 20, **changes) for number in range(3)]])
    sizes, read = [], LocalLocation.read_bytes

    def counted(location, *span):
        content = read(location, *span)
        sizes.append(len(content) * (location.path == shard))
        return content

    monkeypatch.setattr(LocalLocation, "read_bytes", counted)
    assert len(convert(raw, settings=settings).lengths) == 3
    assert 1 <= sum(sizes) / shard.stat().st_size < 1.25
    sizes.clear()
    assert (convert(raw, settings=settings).result.converted, sum(sizes)) == (0, 0)


def test_a_rate_for_all_members_does_not_relabel_a_known_dataset(raw, out):
    write_rlds(raw, "bridge_dataset", train=[[episode(0)]])
    with pytest.raises(RobodataError, match=r"Bridge is recorded at 5 fps, so at 20 fps .* its own `fps: 5`"):
        merge([raw], out, {"fps": 20})
    assert merge([{"path": raw, "fps": 5}], out, {"fps": 20}).result.warnings == []
    assert verified(merge([{"path": raw, "fps": 4}], out.parent / "slow", {"fps": 20, "resample": 4}), raw)
    (said,) = robodata.convert(raw, out.parent / "fast", fps=20, dry_run=True, workers=0).warnings
    assert "Bridge is recorded at 5 fps" in said
