"""An editor that follows the JSON Schemas accepts what robodata accepts, and marks typos."""

import json
import re

import pytest
import yaml
from jsonschema import Draft7Validator

from robodata_pipelines import RobodataError, inspect
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.project import refresh_schema
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.settings.decisions import KEYS
from robodata_pipelines.settings.layers import dataset_settings, parse
from robodata_pipelines.settings.merge_options import MergeSettings
from robodata_pipelines.storage.places import locate
from tests.support.reading import command, convert
from tests.support.recordings import aloha
from tests.support.servers import PROJECT
from tests.support.timed import Bag, Rig


@pytest.fixture(scope="module")
def schemas():
    return {name: json.loads(command("schema", f"{name}.yaml").stdout) for name in ("robodata", "dataset")}


def faults(schema, text):
    return [error.message for error in Draft7Validator(schema).iter_errors(yaml.safe_load(text))]


def schema_named_in(file):
    name = re.match(r"# yaml-language-server: \$schema=(\S+)\n", file.read_text())[1]
    return json.loads((file.parent / name).read_text())


def read_lab(text, folder):
    lab = LabConfig(folder / "robodata.yaml", parse(text.encode(), "robodata.yaml"))
    return [lab.dataset("a"), *map(lab.merge, lab.merges)]


def test_the_schema_of_a_review():
    schema = json.loads(command("schema", "review.yaml").stdout)
    Draft7Validator.check_schema(schema)
    example = re.search(r"```yaml\n(.*?)```", (PROJECT / "docs/cuts-and-labels.md").read_text(), re.DOTALL)[1]
    assert (faults(schema, example), faults(schema, "# Nothing."), (*schema["items"]["properties"],)) == ([], [], KEYS)
    for text in (
        "rating: 6",
        "range: [0, 1]",
        "ranges: [[0, 1, 2]]",
        "subtasks: [{at: soon, text: a}]",
        "marks: [0, 1]",
    ):
        assert faults(schema, f"- {{source: a, {text}}}")


def test_every_setting_has_one_sentence(schemas):
    for schema in schemas.values():
        Draft7Validator.check_schema(schema)
        for model in (schema, *schema["definitions"].values()):
            assert model["additionalProperties"] is False
            for key, setting in model["properties"].items():
                assert re.fullmatch(r"[A-Z](?!.*\. [A-Z]).*\.", setting["description"]), key


@pytest.mark.parametrize(
    "text",
    [
        "# nothing",
        "fps:\ndrop:\nrename:\ncameras: {top: }\nfeatures: {action: {from: }}\nstats:",
        *(f"fps: {rate}" for rate in ("30", "29.97", "29,97", "30000/1001", "30 Hz", "'30'")),
        *(f"{key}: {value}" for key in ("trim", "crop", "align", "strict") for value in ("true", "false", "'Yes'")),
        "trim: {end: true, margin_seconds: '0.5'}",
        "drop: top\nexclude: 3\nsplit_on: None\ntask: 7\ntasks: {3: Lift.}\nonly_successful: 1",
        "exclude: [3, episode_4.hdf5]\nwhere: {operator: [ann, 3], success: true}",
        "codec: AV1\nquality: '20'\nkinds: {a: Depth}\ndata_files_size_in_mb: 1e-3",
        "cameras: {'*': {color_order: BGR, resize: [16, 24], pixel_range: 0..1}, top: {pixel_range: 255}}",
        "features: {action: {from: a, scale: 0.1, offset: [1, 2], function: 'lab.filters:smooth'}}",
        "features: {a: {rotation: {from: euler_ZYX, to: ROT6D, at: 3}}}",
        "features: {a: {rotation: {from: euler, axes: xyz, to: rotvec}}}",
        "align: {method: nearest, max_age: {top: 0.5}, clocks: t, unit: ms, offsets: {top: -0.04}}",
        *(f"stats: {{relative_actions: {value}}}" for value in (50, 0, "false", "{chunk_size: 4, absolute: hand}")),
        *(f"crop: {{resize_size: {size}}}" for size in ("null", "[8, 8]", "{top: [8, 8], wrist: null}")),
        "resample: 29.97\nfeatures: {action: {relative_to: State, absolute: [gripper, 6], delta: false}}",
        "features: {action: {delta: true, absolute: -1, rotation: {from: rotvec, at: 3}}}",
        "modality: {state: {arm: [0, 6]}}",
    ],
)
def test_both_accept(schemas, text):
    dataset_settings([parse(text.encode(), "dataset.yaml")])
    assert not faults(schemas["dataset"], text)
    assert not faults(schemas["robodata"], json.dumps({"defaults": yaml.safe_load(text)}))


@pytest.mark.parametrize(
    "text",
    [
        *("fsp: 30", "fps: fast", "fps: 0", "codec: h265", "quality: 52", "every_nth: 1.5", "strict: maybe"),
        *("trim: {strat: true}", "trim: 3", "align: {method: cubic}", "align: {offsets: 1}", "align: {max_age: 0}"),
        *("cameras: {top: {filp: both}}", "cameras: {top: {resize: [8]}}", "cameras: {top: {pixel_range: 2}}"),
        *("features: {a: {form: b}}", "features: {a: {function: smooth}}", "features: {a: {scale: big}}"),
        *("features: {a: {rotation: {from: quat, to: rot6d}}}", "features: {a: {rotation: {to: rot6d}}}"),
        *("stats: {relative_actions: true}", "crop: {crop_params: {top: [0, 0, 0, 8]}}", "where: {a: []}"),
        *("drop: {a: b}", "holdout: 0.1", "resample: 0", "features: {action: {relative_to: goal}}"),
    ],
)
def test_both_refuse(schemas, text):
    with pytest.raises(RobodataError):
        dataset_settings([parse(text.encode(), "dataset.yaml")])
    assert faults(schemas["dataset"], text)
    assert faults(schemas["robodata"], json.dumps({"datasets": {"a": yaml.safe_load(text)}}))


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("storage_options: {endpoint_url: x, anon: true}\ndatasets: {a: }\nworkers: 0", True),
        ("merges: {m: {from: a, holdout: 10%, export: 2.1, trim: true}}", True),
        ("merges: {m: {from: [a*, {path: b, every_nth: 2}], export: V2.1, cropped: true}}", True),
        ("merges: {m: {from: {path: b}}}", True),
        ("fps: 30", False),
        ("defaults: {fsp: 30}", False),
        ("merges: {m: {form: a}}", False),
        ("merges: {m: {holdout: 1}}", False),
        ("merges: {m: {export: v2.0}}", False),
        ("merges: {m: {from: [{every_nth: 2}]}}", False),
        ("merges: {m: {from: [{path: b, keep_versions: 2}]}}", False),
    ],
)
def test_both_judge_a_lab_alike(schemas, tmp_path, text, is_valid):
    assert bool(faults(schemas["robodata"], text)) != is_valid
    if is_valid:
        read_lab(text, tmp_path)
    else:
        with pytest.raises(RobodataError):
            read_lab(text, tmp_path)


def test_the_examples_in_the_manual(schemas):
    pages = (PROJECT / "README.md", *(PROJECT / "docs").glob("*.md"))
    blocks = [block for page in pages for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    of_a_merge = {field.alias or name for name, field in MergeSettings.model_fields.items()}
    checked = 0
    for block in blocks:
        keys = set(values) if isinstance(values := yaml.safe_load(block), dict) else set()
        # The others are reviews, and Dagster's own settings.
        if keys & schemas["robodata"]["properties"].keys():
            assert not faults(schemas["robodata"], block), block
        elif "from" in keys:
            assert not faults(schemas["robodata"], json.dumps({"merges": {"one": values}})), block
        elif keys & of_a_merge:
            assert not faults(schemas["dataset"], block), block
        else:
            continue
        checked += 1
    assert checked >= 8


def test_init_points_to_a_schema_that_its_files_follow(schemas, tmp_path):
    assert command("init", tmp_path, "--demo").returncode == 0
    file = tmp_path / "robodata.yaml"
    assert schema_named_in(file) == schemas["robodata"]
    uncommented = re.sub(r"(?m)^  # ", "  ", file.read_text())
    for text in (file.read_text(), uncommented, (PROJECT / "robodata.yaml").read_text()):
        assert not faults(schemas["robodata"], text)
    assert [faults(schemas["dataset"], path.read_text()) for path in tmp_path.rglob("dataset.yaml")] == [[]] * 4


def test_a_labs_schema_is_renewed_only_if_its_settings_point_to_it(schemas, tmp_path):
    (file := tmp_path / "robodata.yaml").write_text("raw: here\n")
    refresh_schema(file)
    assert list(tmp_path.iterdir()) == [file]
    file.write_text((PROJECT / "robodata.yaml").read_text())
    (tmp_path / "robodata.schema.json").write_text("{}")
    refresh_schema(file)
    assert schema_named_in(file) == schemas["robodata"]


def test_the_starter_points_to_a_schema_and_changes_no_build(schemas, raw):
    convert(aloha(raw))
    before = discover(locate(raw))
    inspect(raw, write_config=raw / "dataset.yaml", workers=0)
    assert schema_named_in(raw / "dataset.yaml") == schemas["dataset"]
    text = (raw / "dataset.yaml").read_text()
    assert not faults(schemas["dataset"], text)
    assert not faults(schemas["dataset"], re.sub(r"(?m)^(  |)# (?=[-\"]|\w+: )", r"\1", text))
    after = discover(locate(raw))
    assert (after.signature, after.times, [*after.files]) == (before.signature, before.times, ["dataset.yaml"])
    assert convert(raw).result.status == "skipped"


def test_a_schema_in_a_subfolder_or_in_a_bag_makes_nothing_stale(raw):
    aloha(raw / "monday")
    Bag("sqlite").add_rig(Rig.of(0, 1)).write(raw, "bag")
    before = discover(locate(raw)).signature
    for folder in ("monday", "bag"):
        (raw / folder / "dataset.schema.json").write_text("{}")
    assert discover(locate(raw)).signature == before
