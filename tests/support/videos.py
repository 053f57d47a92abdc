"""Videos as other programs write them, and the pictures that FFmpeg's own command shows for them."""

import io
import shutil
import subprocess

import av
import numpy as np
from PIL import Image

from tests.support.lerobots import lacking


def write_video(path, pictures, times=None, fps=30, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as video:
        stream = video.add_stream("libx264", fps, width=pictures.shape[2], height=pictures.shape[1])
        for picture, time in zip(pictures, range(len(pictures)) if times is None else times, strict=True):
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts = time
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


def ffmpeg(*words):
    program = shutil.which("ffmpeg") or lacking("FFmpeg is not on the path.")
    return subprocess.run([program, "-v", "error", "-y", *map(str, words)], capture_output=True, check=True).stdout


def as_played(path):
    return np.asarray(
        Image.open(io.BytesIO(ffmpeg("-i", path, "-frames:v", 1, "-c:v", "ppm", "-f", "image2pipe", "-")))
    )


def turn(path, matrix):
    """Writes the four numbers of a display matrix into the track's header, as a phone does."""
    content = bytearray(path.read_bytes())
    at = content.rindex(b"tkhd") + 44
    content[at : at + 20] = (np.array([*matrix[:2], 0, *matrix[2:]]) * 65536).astype(">i4").tobytes()
    path.write_bytes(content)
