"""An export of one member of the merge's workload."""

from pathlib import Path

from benchmarks.merging import EPISODES, build_members
from benchmarks.timing import alternating, compared, copying, fresh, ours


def measure(work: Path, clips: list, repeats: int):
    source = build_members(work, clips)[0]
    times = alternating(
        repeats,
        copy=lambda: copying([source], fresh(work / "out")),
        ours=lambda: ours("export", source, fresh(work / "old"), expect={"episodes": EPISODES}),
        files=lambda: copying([work / "old"], fresh(work / "out")),
    )
    for name, what in (("copy", "its source's files"), ("files", "its own files")):
        yield compared(f"Export of {EPISODES} episodes, against copying {what}", times["ours"], times[name])
