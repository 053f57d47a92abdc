"""Makes the mapped action agree with the state, and notes what later episodes have to agree with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from robodata_pipelines.recordings.mapping.columns import ACTION, STATE, Column
from robodata_pipelines.recordings.mapping.evidence import MOST_JOINTS, Expected
from robodata_pipelines.recordings.mapping.joints import Freedom, Joint, match
from robodata_pipelines.recordings.mapping.sampling import Sampler
from robodata_pipelines.recordings.slices import KeySlice
from robodata_pipelines.remarks import Remark, about, notice
from robodata_pipelines.settings.sections import FeatureSettings


@dataclass
class Agreement:
    """It changes the mapper's `columns`, and adds to its `remarks`."""

    columns: dict[str, Column]
    remarks: list[Remark]
    features: Mapping[str, FeatureSettings]
    sampler: Sampler
    joints_of: Callable[[Sequence[KeySlice]], list[Joint]]

    def _vector(self, name: str) -> Column | None:
        """A feature whose values can be compared as joints."""
        column, feature = self.columns.get(name), self.features.get(name) or FeatureSettings()
        is_vector = column and column.kind == "numeric" and len(column.shape) == 1 and column.shape[0] <= MOST_JOINTS
        return column if is_vector and not (feature.function or feature.rotation) else None

    def match_joints(self, is_kept: bool) -> dict[int, int]:
        """Gives the action the state's order, and returns the place in the state of each of its values."""
        action, state = self._vector(ACTION), self._vector(STATE)
        feature = self.features.get(ACTION) or FeatureSettings()
        if not action or not state or feature.names or is_kept or action.shape == (1,):
            return {}
        freedom = Freedom.WITHIN_KEYS if feature.sources else Freedom.ALL
        freedom = Freedom.NONE if feature.by_place or any(source.index for source in action.inputs) else freedom
        # Its `names` do not move a value, but may say what it is.
        given = (self.features.get(STATE) or FeatureSettings()).names
        named = replace(state, names=given) if given and len(given) == state.shape[0] else state
        found, commands, states = (
            self.sampler.followers(action, state),
            *map(self.joints_of, (action.inputs, state.inputs)),
        )
        matched = match(action, commands, named, states, found, freedom)
        self.columns[ACTION] = matched.action
        if matched.is_moved:
            text = "had its joints in another order than the state, and now has the state's."
            remedy = 'To keep its own, give it a `from` with a slice, such as "KEY[:]".'
            self.remarks.append(about(ACTION, notice("reordered", f"{text} {remedy}", features=[ACTION])))
        return matched.pairs

    def expected(self, pairs: dict[int, int]) -> Expected:
        vectors = (column for column in map(self._vector, (STATE, ACTION)) if column and not column.ahead)
        usual = {column.name: self.sampler.extents(column) for column in vectors if not column.unit}
        return Expected(pairs, {name: extent for name, extent in usual.items() if extent})
