"""A recipe changes when the part would, and for no other reason. A changed one encodes every user's video again."""

import dataclasses
from dataclasses import replace
from fractions import Fraction

import pytest

from robodata_pipelines.dataset.video_writer import DefaultQuality
from robodata_pipelines.hashing import recipe, step
from robodata_pipelines.recordings.kinds import Geometry
from robodata_pipelines.recordings.mapping.columns import Column, Picture
from robodata_pipelines.recordings.slices import KeySlice
from robodata_pipelines.sources.content import encoding_of, recipes_of
from robodata_pipelines.steps.crop import CameraCrop, Crop
from tests.support.reading import convert
from tests.support.recordings import add_aloha, aloha

CAMERA = Column(
    "observation.images.top",
    "camera",
    (KeySlice("top"),),
    (32, 48, 3),
    "uint8",
    Picture(Geometry(32, 48, 3)),
    is_video=True,
)
ACTION = Column("action", "numeric", (KeySlice("action"),), (4,), "float32")


def recipes(camera=CAMERA, action=ACTION, codec="h264"):
    encodings = {camera.name: encoding_of(camera, Fraction(30), codec, DefaultQuality())}
    return list(recipes_of([action, camera], encodings, Fraction(30), 1).values())


def test_the_strings_are_pinned():
    assert recipes() == ["6967e642a5465b860fdcc5ed5efde967", "60ee16e1741aada3830f864bdc08cb3c"]
    assert recipes(codec="av1")[1] == "8a37f722681b0e5b3f80de2fdb01fdf4"
    assert (
        recipe(Crop({"top": CameraCrop((0, 8, 32, 32), (16, 16), (32, 48, 3), False)}).recipe_of("top"))
        == "14ec3614fbb39659ebe81a4c7337a0de"
    )


def test_a_new_field_at_its_default_changes_nothing():
    before = dataclasses.make_dataclass("Before", [("flip", str)])
    after = dataclasses.make_dataclass("After", [("flip", str), ("gamma", float, 1.0)])
    assert step("picture", 1, before("both"), "flip") == step("picture", 1, after("both"), "flip", "gamma")
    assert step("picture", 1, before("both"), "flip") != step("picture", 1, after("both", 2.2), "flip", "gamma")
    assert step("picture", 1, before("both"), "flip") != step("picture", 2, before("both"), "flip")


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({"camera": replace(CAMERA, name="observation.images.high", quality=21)}, [True, True]),
        ({"action": replace(ACTION, names=("a", "b", "c", "d"))}, [True, True]),
        ({"camera": replace(CAMERA, quality=22)}, [True, False]),
        ({"camera": replace(CAMERA, picture=replace(CAMERA.picture, flip="both"))}, [True, False]),
        ({"camera": replace(CAMERA, picture=replace(CAMERA.picture, bgr=True))}, [True, False]),
        ({"action": replace(ACTION, dtype="float64")}, [False, True]),
        ({"action": replace(ACTION, ahead=1)}, [False, True]),
        ({"action": replace(ACTION, inputs=(KeySlice("action", (0, 4, None)),))}, [False, True]),
    ],
)
def test_a_change_reaches_only_its_own_part(change, same):
    assert [old == new for old, new in zip(recipes(), recipes(**change), strict=True)] == same


def test_spelled_out_and_improved_defaults_encode_nothing(raw, encodings, monkeypatch):
    convert(aloha(raw))
    encodings.clear()
    spelled = {"quality": 21, "codec": "h264", "every_nth": 1, "cameras": {"*": {"flip": "none", "resize": [32, 48]}}}
    assert convert(raw, settings=spelled).result.status == "skipped"
    monkeypatch.setattr(DefaultQuality.__init__, "__defaults__", (15,) * 3)
    add_aloha(raw, 3)
    assert (convert(raw).result.converted, len(encodings)) == (1, 2)
