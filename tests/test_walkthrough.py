"""docs/walkthrough.md runs as it is written, and prints what it shows."""

import difflib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.lerobots import OLD, environment
from tests.support.reading import command
from tests.support.reviewing import reviewing
from tests.support.servers import PROJECT

PAGE = (PROJECT / "docs/walkthrough.md").read_text()
# The page trains a whole ACT, which takes a minute and 600 MB of disk.
SMALL = ["--policy.device=cpu", "--policy.dim_model=32", "--policy.dim_feedforward=32", "--num_workers=0"]
COUNTS = r"\d+ (?:episodes?|frames|converted|reused)|\(\d+,[\d, ]*\)"


def words(line):
    """Without timings and sizes."""
    return re.findall(r"[\w.]*\w", re.sub(r"[\d.]+ (s|[kMG]B)\b", "", line))


def is_printed(shown, printed):
    """Some line has the same counts and shapes, and most of the words in their order."""

    def fits(line):
        same = difflib.SequenceMatcher(None, words(shown), words(line)).get_matching_blocks()
        has_counts = set(re.findall(COUNTS, shown)) <= set(re.findall(COUNTS, line))
        return has_counts and sum(block.size for block in same) >= 0.6 * len(words(shown))

    return any(map(fits, printed.splitlines()))


def run(line, folder, lerobots):
    """What one line of the page prints."""
    program, *arguments = shlex.split(line.removeprefix("HF_HUB_OFFLINE=1 "))
    if (program, arguments[0]) == ("robodata", "review"):
        with reviewing(folder, *arguments[1:]) as page:
            page.decide(next(iter(page.rows())), decision="drop", reason="The elbow jumps.")
        return ""
    if program == "robodata":
        done = command(*arguments, cwd=folder, fresh=True)
    else:
        is_python = program in ("python", "lerobot-train")
        path = Path(lerobots(OLD).python if program == "lerobot-train" else sys.executable).with_name(program)
        done = subprocess.run(
            [path if is_python else program, *arguments, *SMALL * (program == "lerobot-train")],
            cwd=folder,
            env=environment(folder / ".huggingface"),
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    return (done.stderr + done.stdout).replace(f"{folder}/", "")


def test_the_walkthrough(tmp_path, lerobots):
    printed, compared = "", 0
    for name, language, block in re.findall(r"(?:into `(\S+)`:\n\n)?```(\w+)\n(.*?)```", PAGE, re.DOTALL):
        if language == "sh":
            printed = "".join(run(line, tmp_path, lerobots) for line in block.replace("\\\n", "").splitlines())
        elif language == "text":
            assert not [line for line in block.splitlines() if line and not is_printed(line, printed)], printed
            compared += 1
        else:
            (tmp_path / name).write_text(block)
    assert compared == PAGE.count("```text") > 0


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("3 episodes and 302 frames, 9.9 MB: 0 converted, 3 reused in 70.1 s", True),
        ("4 episodes, 302 frames, 1.1 MB; 0 converted and 3 reused in 2.3 s", False),
        ("failed: no such folder", False),
    ],
)
def test_the_comparison_allows_rewording_but_no_other_result(printed, expected):
    assert is_printed("3 episodes, 302 frames, 1.1 MB; 0 converted and 3 reused in 2.3 s", printed) is expected
