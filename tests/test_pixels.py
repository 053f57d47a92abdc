"""Depth comes back exactly from other libraries' readers."""

import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from robodata_pipelines.pixels import encode_lossless

RANDOM = np.random.default_rng(0)
PICTURES = {
    "millimetres": RANDOM.integers(0, 65536, (480, 640)).astype(np.float32),
    "flat": np.full((480, 640), 1.5, np.float32),
    "not finite": np.float32([[np.nan, np.inf, -0.0], [1e-40, -np.inf, 3]]),
    "one column of integers": RANDOM.integers(-(2**31), 2**31, (9, 1)).astype(np.int32),
}


@pytest.mark.parametrize("picture", PICTURES.values(), ids=PICTURES)
def test_wide_pictures_are_exact_in_pillow_and_libtiff(picture):
    content = encode_lossless(picture[..., None])
    for read in (np.asarray(Image.open(io.BytesIO(content))), imagecodecs.tiff_decode(content)):
        assert (read.dtype, read.tobytes()) == (picture.dtype, picture.tobytes())


def test_the_oldest_pillow_that_datasets_allows_reads_depth(old_readers, tmp_path):
    (tmp_path / "depth").write_bytes(encode_lossless(PICTURES["millimetres"]))
    script = "import sys, numpy, PIL.Image; print(numpy.asarray(PIL.Image.open(sys.argv[1])).sum(dtype='f8'))"
    assert float(old_readers(script, tmp_path / "depth")) == PICTURES["millimetres"].sum(dtype="f8")
