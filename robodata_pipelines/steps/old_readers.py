"""Leaves out the columns on which the readers of v2.1 fail, and gives them the action and the state as floats."""

from dataclasses import dataclass, replace

from robodata_pipelines.dataset.features import ACTION, STATE
from robodata_pipelines.dataset.v2 import is_loadable
from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.remarks import about, notice
from robodata_pipelines.steps.step import Step, apply_step

_LEFT_OUT = "is left out, because the lerobot that reads v2.1 fails on its type."
_AS_FLOATS = "is exported as float32, because GR00T would normalise it in whole numbers."


def for_old_readers(listed: SourceEpisodes) -> SourceEpisodes:
    features = listed.info.features
    left_out = [name for name, feature in features.items() if not is_loadable(feature)]
    signals = (name for name in (ACTION, STATE) if name in features and features[name].is_number)
    floats = [name for name in signals if not features[name].dtype.startswith("float")]
    return apply_step(listed, OldReaders(left_out, floats)) if left_out or floats else listed


@dataclass(frozen=True)
class OldReaders(Step):
    """It changes the features. `Conform` follows it, and gives the rows their form."""

    name = "old_readers"
    left_out: list[str]
    floats: list[str]

    def schema(self, listed: SourceEpisodes) -> SourceEpisodes:
        features = {name: feature for name, feature in listed.info.features.items() if name not in self.left_out}
        features |= {name: replace(features[name], dtype="float32") for name in self.floats}
        texts = dict.fromkeys(self.left_out, _LEFT_OUT) | dict.fromkeys(self.floats, _AS_FLOATS)
        remarks = [about(name, notice("for_old_readers", text, features=[name])) for name, text in texts.items()]
        return replace(listed, info=replace(listed.info, features=features), remarks=[*listed.remarks, *remarks])

    def apply(self, episode: Episode, listed: SourceEpisodes) -> Episode:
        return replace(episode, recipes=episode.recipes_with(self.recipe))
