"""Formats 1 and 2 took the digest of only eight pictures of an episode that shares an HDF5 file.

Format 2 stored a digest of all pictures beside it. Both can be turned into today's only with the source at hand. Until
a build has done so, the part's digest starts with `SAMPLED`.
"""

from typing import Any

from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import COPIED, TABLE

SAMPLED = "sampled:"
"""As long as the start of a digest that the index keeps."""
_PICTURES = 8


def sampled_frames(length: int) -> list[int]:
    return sorted({(length - 1) * number // (_PICTURES - 1) for number in range(_PICTURES)})


def joined(of_sample: str, of_all: str) -> str:
    return fingerprint(of_sample, of_all) if of_all else of_sample


def migrate(record: dict[str, Any]) -> None:
    """Format 1 does not say which digests are of a sample. To mark one too many costs only a read."""
    may_share_hdf5 = record["source"] != record["recording"] and not record["recording"].endswith((".zarr", ".zip"))
    for name, part in record["parts"].items():
        of_all = part.pop("whole_digest", "")
        has_pictures = part["recipe"] != COPIED and (name != TABLE or part.get("pictures"))
        if record["length"] > _PICTURES and (of_all or (may_share_hdf5 and has_pictures)):
            part["digest"] = SAMPLED + joined(part["digest"], of_all)
