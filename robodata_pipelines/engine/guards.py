"""What a build refuses to do to published episodes. Each guard reads the changes, before anything is encoded."""

from collections.abc import Collection, Sequence
from typing import Any

from robodata_pipelines.dataset.labels import is_label
from robodata_pipelines.engine.changes import EpisodeChange, Reason
from robodata_pipelines.engine.source import SourceEpisodes, State
from robodata_pipelines.errors import PassingError, RobodataError, some
from robodata_pipelines.manifest.integrity import Published
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.remarks import INTERRUPTED, Level, Remark, reasons, sentences
from robodata_pipelines.settings.labels import uncut_name
from robodata_pipelines.settings.options import NAMING_FEATURES, DatasetSettings

ALLOW_REMOVAL = "run once with `allow_removal` (--allow-removal)"


def _gone(changes: Sequence[EpisodeChange]) -> list[str]:
    return [change.source for change in changes if change.reason is Reason.GONE]


def refuse_many_vanished(changes: Sequence[EpisodeChange]) -> None:
    """So many at once are more likely a lost mount or a slip than a decision."""
    gone, published = _gone(changes), sum(change.old is not None for change in changes)
    if len(gone) > 3 and len(gone) * 5 > published:
        raise RobodataError(
            f"{len(gone)} of the {published} published episodes have vanished from the recordings ({some(gone, 3)}), "
            f"so nothing was changed. Restore them; or {ALLOW_REMOVAL} to remove them; or set `keep_missing: true` if "
            "they were archived."
        )


def refuse_losing_archived(changes: Sequence[EpisodeChange], settings: DatasetSettings) -> None:
    if not (lost := [change for change in changes if change.is_archived and change.is_loss]):
        return
    causes = {
        Reason.DROPPED: ("A review drops it", "Keep it there"),
        Reason.EXCLUDED: ("The settings leave it out", "Restore the settings"),
        Reason.CANNOT_STAY: ("It does not fit the features or settings, or its files are damaged", "Restore those"),
    }
    cause, remedy = causes.get(lost[0].reason, ("The settings take a camera from it", "Restore the settings"))
    if deltas := lost[0].sampled_deltas:
        cause = f"An older release sampled its '{deltas[0]}', which is each step's change and is now added up"
        remedy = f"Set `features: {{{deltas[0]}: {{delta: false}}}}` to sample all episodes (their motions fall short)"
    if not settings.keep_missing:
        cause = "The dataset was built with `keep_missing: true`, which is not set now"
        remedy = "Set `keep_missing: true` again"
    names = some((change.old.name for change in lost if change.old), 3)
    raise RobodataError(
        f"This would delete the only copy of {names}, whose recording is gone. {cause}. Nothing was changed. "
        f"{remedy}, or bring the recording back. To delete it, {ALLOW_REMOVAL}."
    )


def refuse_other_operation(previous: ManifestRoot, operation: str) -> None:
    if previous.operation != operation and previous.made_with.keep_missing:
        raise RobodataError(
            f"The output was made by {previous.operation} with `keep_missing`, so it may hold the only copy of "
            f"archived episodes. Nothing was changed. Choose another destination, or also {ALLOW_REMOVAL}."
        )


def refuse_mistakes(listed: SourceEpisodes) -> None:
    """The episode that was meant would be published."""
    if listed.mistakes:
        raise RobodataError(f"{' '.join([*listed.mistakes.values()][:3])} Nothing was changed.")


def refuse_other_source(
    changes: Sequence[EpisodeChange], listed: SourceEpisodes, before: str, now: str, remedy: str
) -> None:
    """For a source in another place. `before` is empty if the manifest does not say where the last one was."""
    staying = [change for change in changes if (change.listed or change.kept) and change.old and not change.old.missing]
    is_known = any(change.listed and not change.is_retake for change in staying)
    lost = _gone(changes) + [change.source for change in changes if change.is_retake]
    if not lost and any(episode.state is State.WAITING for episode in listed.episodes):
        return
    lost += [change.source for change in staying if not (is_known or change.is_retake)]
    if lost and (before or not is_known):
        raise RobodataError(
            f"The output was built from {before or 'other recordings'}, and {now} lacks its episodes "
            f"{some(lost, 3)}. Nothing was changed. {remedy}"
        )


def refuse_lost_features(published: Published, listed: SourceEpisodes, force: bool) -> None:
    """A feature goes only when a setting says so. `force` gives up numbers too, but no camera."""
    before, sources = published.root.made_with, published.root.schema.sources
    lost = {name: feature for name, feature in published.features.items() if name not in listed.info.features}
    # These come and go with the review.
    lost = {name: feature for name, feature in lost.items() if not is_label(name, feature)}
    if lost and _values_of(before, NAMING_FEATURES) != _values_of(listed.settings, NAMING_FEATURES):
        # The settings explain only those whose keys are still in the recordings.
        lost = {name: lost[name] for name in lost if sources.get(name) and not listed.keys & {*sources[name]}}
    if not lost:
        return
    was_split = {entry.recording: uncut_name(entry.source) != entry.recording for entry in published.snapshot.entries}
    if any(
        was_split.get(episode.recording) == (uncut_name(episode.source) == episode.recording)
        for episode in listed.ready
    ):
        if not force and before.split_on == listed.settings.split_on:
            raise RobodataError(
                f"The recordings are now cut into other episodes, and so the dataset would lose {some(map(repr, lost))}"
                ". Nothing was changed. `force` builds it anew."
            )
    elif (has_pictures := any(feature.is_picture for feature in lost.values())) or not force:
        raise RobodataError(
            f"The dataset would lose {some(map(repr, lost))}, which the recordings no longer give. Nothing was "
            f"changed. Restore them, or {ALLOW_REMOVAL}{'' if has_pictures else ' or `force`'}."
        )


def _values_of(settings: DatasetSettings, names: Collection[str]) -> list[dict[str, Any]]:
    """These settings, for the dataset and for each subfolder that has others."""
    root, *folders = (each.model_dump(include={*names}) for each in (settings, *settings._folders.values()))
    return [root, *(values for values in folders if values != root)]


def fault_of(remarks: Sequence[Remark]) -> type[RobodataError]:
    """The kind of error for a build that fails because episodes were set aside."""
    return PassingError if any(remark.kind == INTERRUPTED for remark in remarks) else RobodataError


def refuse_if_strict(settings: DatasetSettings, remarks: Sequence[Remark]) -> None:
    if settings.strict and reasons(remarks):
        raise fault_of(remarks)(f"With `strict`, nothing is published while an episode is bad. {reasons(remarks)}")


def must_wait(
    changes: Sequence[EpisodeChange], waiting: Collection[str], remarks: Sequence[Remark], may_remove: bool
) -> bool:
    """Whether an episode that cannot stay as it is published is still being written. Raises if one would be lost."""
    lost = [change.old for change in changes if change.old and change.reason is Reason.CANNOT_STAY]
    if any(old.source in waiting or old.recording in waiting for old in lost):
        return True
    if lost and not may_remove:
        raise fault_of(remarks)(
            f"{some((old.source for old in lost), 3)} cannot be read now. The earlier copy cannot stay as published "
            "either, because the features or settings have changed, or its files are damaged. Nothing was changed. "
            f"Restore the recordings or the settings, or remove it with `allow_removal` (--allow-removal). "
            f"{reasons(remarks)}"
        )
    return False


def nothing_usable(source: str, remarks: Sequence[Remark]) -> RobodataError:
    if any(remark.kind == "dropped" for remark in remarks) and not reasons(remarks):
        return RobodataError(
            f"The review drops every episode of {source}, and a dataset cannot be empty. So whatever is published "
            "still holds them. Keep one, or delete the dataset and take it out of its merges."
        )
    why = reasons(remarks) or " ".join(sentences(remarks, Level.NOTICE)) or "Its recordings hold no episodes yet."
    return fault_of(remarks)(f"{source} has no usable episode, so nothing was published. {why}")
