"""The splits that a dataset declares in info.json, such as {"train": "0:80", "test": "80:100"}."""

import itertools
import re
from collections.abc import Iterable, Mapping

SPLIT, TRAIN = "split", "train"
"""The attribute that names an episode's split, and the split of an episode that has none."""
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|eval(uation)?|dev|held.?out|hold.?out)(?![a-z])")


def split_of(attributes: Mapping[str, object]) -> str:
    return str(attributes.get(SPLIT, TRAIN))


def is_held_out(attributes: Mapping[str, object]) -> bool:
    """Whether its source declares that the episode is not for training."""
    return SPLIT in attributes and bool(_HELD_OUT.search(split_of(attributes).casefold()))


def splits_by_episode(declared: object, episodes: int) -> dict[int, str]:
    """Empty if all are for training."""
    pairs = declared.items() if isinstance(declared, dict) else ()
    ends = {str(name): re.fullmatch(r"\s*(\d{0,9})\s*:\s*(\d{0,9})\s*", str(span)) for name, span in pairs}
    spans = {name: range(episodes)[int(at[1] or 0) : int(at[2] or episodes)] for name, at in ends.items() if at}
    # An episode in two splits belongs to the one that is held out.
    names = sorted(spans, key=lambda name: is_held_out({SPLIT: name}))
    return {index: name for name in names for index in spans[name]} if spans.keys() - {TRAIN} else {}


def declared_splits(splits: Iterable[str]) -> dict[str, str]:
    """From each episode's split. The episodes of one split lie together."""
    declared, start = {}, 0
    for name, episodes in itertools.groupby(splits):
        stop = start + sum(1 for _ in episodes)
        declared[name], start = f"{start}:{stop}", stop
    return declared
