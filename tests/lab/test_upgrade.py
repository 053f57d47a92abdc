"""A lab that the release with manifest format 1 has built."""

import json
import shutil

from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.situation import look_around
from tests.support.recordings import aloha
from tests.support.servers import PROJECT


def test_the_launchpads_overrides_hold_and_the_old_file_goes(raw, tmp_path):
    for name, kind in (("arm", "lerobot"), ("arm-crop", "cropped")):
        shutil.copytree(PROJECT / "tests/stored/format-1-lab" / name, tmp_path / "data" / kind / "arm")
    aloha(raw / "arm")
    (tmp_path / "robodata.yaml").write_text("{raw: raw, settle_seconds: 0, defaults: {fps: 30}}")
    lab = LabConfig.load(tmp_path / "robodata.yaml")
    seen = {"inputs": {}, "overrides": {"cropped_dataset": {"resize_size": [16, 16]}}}
    (lab.output / ".robodata/seen/arm.json").write_bytes(json.dumps(seen).encode())
    for _ in range(2):
        assert look_around(lab, "arm").cropped.inputs["crop"].overrides == {"resize_size": [16, 16]}
        assert not (tmp_path / "data/.robodata").exists()
