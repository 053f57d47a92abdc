"""People forget options, change settings, archive, review and hold out. Nothing may be lost, come back or move."""

import shutil
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import robodata_pipelines as robodata
from robodata_pipelines.errors import RobodataError
from tests.review.test_decisions import session_of
from tests.support.reading import Output
from tests.support.recordings import TOP, add_aloha
from tests.support.timed import takes, takes_in

OF_ANY = [
    {},
    {"fps": 15},
    {"every_nth": 2},
    {"action_from_next_state": True},
    {"cameras": {"top": {"quality": 30}}},
    {"task": "Other words."},
    {"exclude": ["*_1.*"]},
]
SETTINGS = {
    "arrays": [*OF_ANY, {"features": {"action": {"from": "observations/qvel"}}}, {"drop": ["wrist"]}],
    "bags": [*OF_ANY, {"align": {"offsets": {"top": 0.01}}}, {"align": {"method": {"leader": "linear"}}}],
}
choices = st.integers(0, 99)


class Slips(RuleBasedStateMachine):
    """`dataset` is converted from the recordings. `direct` merges those, and `merged` the dataset."""

    @initialize(kind=st.sampled_from([*SETTINGS]))
    def start(self, kind):
        self.folder, self.kind, self.count = Path(tempfile.mkdtemp()), kind, 0
        self.raw, self.config = self.folder / "raw", self.folder / "c.yaml"
        self.files, self.dropped, self.share, self.sides = {}, set(), 0.5, {}
        self.only_copies = {"dataset": set(), "direct": set()}
        for place in range(6):
            self.record(place)
        self.change_a_setting(0)
        self.build("dataset", True, False, False)
        self.build("direct", True, False, False)

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def takes_of(self, name):
        if not (root := self.folder / name).exists():
            return set()
        return {*takes_in(root)} if self.kind == "bags" else {number // 1000 for number in Output(root).numbers(TOP)}

    def published(self, name):
        return self.takes_of(name) | self.takes_of(f"{name}_val")

    @rule(place=st.integers(0, 7))
    def record(self, place):
        """Under a name that an archived take may have had."""
        if place not in self.files:
            self.count += 1
            if self.kind == "bags":
                file = takes(self.folder / "new", [self.count]) / f"take_{self.count}.mcap"
            else:
                file = add_aloha(self.folder / "new", self.count)
            self.raw.mkdir(exist_ok=True)
            self.files[place] = self.count, file.rename(self.raw / f"episode_{place}{file.suffix}")

    @precondition(lambda self: len(self.files) > 4)
    @rule(choice=choices)
    def archive(self, choice):
        take, file = self.files.pop(sorted(self.files)[choice % len(self.files)])
        file.unlink()
        for name, archived in self.only_copies.items():
            archived |= {take} & self.published(name) - self.dropped

    @rule(choice=choices)
    def change_a_setting(self, choice):
        self.chosen = SETTINGS[self.kind][choice % len(SETTINGS[self.kind])]
        self.config.write_text(yaml.safe_dump({"fps": 30, "keep_missing": True} | self.chosen))

    @rule()
    def lose_the_config(self):
        self.config.unlink(missing_ok=True)

    @precondition(lambda self: len(self.dropped) < 2)
    @rule(choice=choices)
    def drop(self, choice):
        session, dataset = session_of(self.folder / "dataset"), self.folder / "dataset"
        order = (
            takes_in(dataset) if self.kind == "bags" else [*dict.fromkeys(n // 1000 for n in Output(dataset).numbers())]
        )
        row = next(row for row in session.rows.values() if row.index == choice % len(order))
        session.decide({row.id: {"decision": "drop"}})
        self.dropped.add(order[row.index])

    @rule(share=st.sampled_from([0.3, 0.5, 0.6]))
    def change_the_share(self, share):
        self.share = share

    @rule(
        name=st.sampled_from(["dataset", "direct", "merged"]),
        gives_options=st.booleans(),
        force=st.sampled_from([False, False, True]),
        allow_removal=st.sampled_from([False, False, False, True]),
    )
    def build(self, name, gives_options, force, allow_removal):
        place, options = self.folder / name, {"force": force, "allow_removal": allow_removal, "workers": 0}
        gives_options = gives_options or not place.exists()
        if gives_options and name != "merged" and self.config.exists():
            options["config"] = self.config
        try:
            if name == "dataset":
                robodata.convert(self.raw, place, **options)
            else:
                source = self.raw if name == "direct" else self.folder / "dataset"
                robodata.merge([source], place, holdout=self.share if gives_options else None, **options)
        except RobodataError as error:
            if "training set would be empty" in str(error) or ("--allow-removal" in str(error) and not allow_removal):
                return
            raise
        published = self.published(name)
        assert not published & self.dropped
        if name != "merged":
            left_out = {take for place, (take, _) in self.files.items() if place == 1}
            assert {take for take, _ in self.files.values()} - self.dropped - left_out <= published
            self.only_copies[name] &= published if allow_removal else self.only_copies[name]
        if name != "dataset":
            self.check_sides(name, self.share if gives_options else self.sides[name][0])

    def check_sides(self, name, share):
        """For one share, an episode has one side in every merge. One that is archived stays where it is."""
        now = {take: ending for ending in ("", "_val") for take in self.takes_of(name + ending)}
        was_share, before = self.sides.get(name, (share, {}))
        present = {take for take, _ in self.files.values()} if name == "direct" else now.keys()
        for take, side in now.items():
            if share == was_share or take not in present:
                assert before.get(take, side) == side
            if take in present:
                assert self.sides.setdefault((share, take), side) == side
        self.sides[name] = share, now

    @invariant()
    def no_only_copy_goes_and_no_episode_is_on_both_sides(self):
        for name, archived in self.only_copies.items():
            assert archived <= self.published(name)
        for name in ("direct", "merged"):
            assert not self.takes_of(name) & self.takes_of(f"{name}_val")


TestSlips = pytest.mark.slow(Slips.TestCase)
TestSlips.settings = settings(
    phases=["generate"], max_examples=8, stateful_step_count=22, deadline=None, derandomize=True, database=None
)
