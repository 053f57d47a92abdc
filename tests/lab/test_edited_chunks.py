"""An edit inside a zarr array changes no file that the listing has."""

import zarr

from tests.support.reading import command
from tests.support.recordings import THREE, age, buffer, paint


def test_build_sees_an_edited_chunk(lab):
    path = buffer(lab.raw / "arm/a.zarr", THREE, version=3)
    age(lab.raw)
    lab.configure(defaults={"fps": 30, "crop": False})
    command("build")
    zarr.open_group(path)["data/top"][3] = paint([777])[0]
    assert "chunks have changed" in command("build").stdout
    assert lab.output("arm").numbers()[3] == 777
    assert "It is up to date" in command("build").stdout
