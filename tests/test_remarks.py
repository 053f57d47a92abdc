"""The one renderer of remarks."""

import dataclasses

import robodata_pipelines as robodata
from robodata_pipelines.remarks import Level, lines, notice, render, sentences, set_aside, still_written, warning


def test_like_remarks_become_one_sentence_that_starts_with_the_sources():
    remarks = [warning("dark", "It is dark.", [f"{n}.h5"]) for n in range(7)] + [warning("rate", "Check the rate")]
    assert sentences([*remarks, notice("other", "Unrelated.")], Level.WARNING) == [
        "0.h5, 1.h5, 2.h5, 3.h5, 4.h5 and 2 more: It is dark.",
        "Check the rate.",
    ]


def test_each_level_has_its_field_and_its_line():
    remarks = [
        notice("a", "One."),
        warning("b", "Two."),
        set_aside("c", "x.h5", "it is empty"),
        still_written(["y.h5"]),
    ]
    result = render(robodata.BuildResult(status="written", path="", repo_id=""), remarks)
    assert {key: dataclasses.asdict(result)[key] for key in ("notices", "warnings", "rejected", "waiting")} == {
        "notices": ["One."],
        "warnings": ["Two."],
        "rejected": [{"source": "x.h5", "reason": "it is empty"}],
        "waiting": ["y.h5"],
    }
    assert [f"{level}: {text}" for level, text in lines(result)][1:3] == [
        "warning: Two.",
        "set aside: x.h5: it is empty.",
    ]
