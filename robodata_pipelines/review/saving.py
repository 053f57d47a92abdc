"""Saves what the page asks for, unless that would replace a decision that the page has not shown."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, ValidationInfo, field_validator

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.review.session import OutdatedError, ReviewSession
from robodata_pipelines.review.table import UNDECIDED, Query, Row, digest_of
from robodata_pipelines.settings.decisions import LABELS

OneLine = Annotated[str, Field(max_length=2000), AfterValidator(lambda text: " ".join(text.split()))]


class ConflictError(OutdatedError):
    """Another tab, or an editor, has decided on the episode meanwhile."""


class DecisionEdit(BaseModel):
    """The fields of a decision. One that is left out stays as it is, and an empty one is cleared."""

    decision: Literal["keep", "drop", ""] | None = None
    reason: OneLine | None = None
    task: OneLine | None = None
    ranges: Any = None
    subtasks: Any = None
    """Here null goes back to the source's own, and an empty list says that there are none."""
    marks: Any = None
    rating: Any = None

    @field_validator(*LABELS)
    @classmethod
    def _as_in_a_decision(cls, value: Any, about: ValidationInfo) -> Any:
        name = str(about.field_name)
        if not value and (name != "subtasks" or value is None):
            return getattr(UNDECIDED, name)
        try:
            return LABELS[name](value)
        except RobodataError as error:
            raise ValueError(str(error).removesuffix(".")) from None

    @property
    def values(self) -> dict[str, Any]:
        given = ((name, value) for name, value in self if name in self.model_fields_set)
        return {name: value for name, value in given if value is not None or name == "subtasks"}


class DecisionRequest(BaseModel):
    """Changes by episode; or one `change` for the `count` episodes that `query` shows, which had this `digest`."""

    changes: dict[str, DecisionEdit] = {}
    seen: DecisionEdit = DecisionEdit()
    """What the page showed of the fields that `changes` set."""
    query: Query | None = None
    change: DecisionEdit = DecisionEdit()
    count: int = 0
    digest: str = ""
    only_if: DecisionEdit | None = None
    """For an undo: it leaves alone each episode whose decision is no longer this, or that is gone."""
    only_if_each: dict[str, DecisionEdit] = {}
    """Takes the place of `only_if` for these episodes."""
    path: str = ""
    """Of the dataset, since another may be served under the same key by now."""
    token: str = Field(default="", max_length=100)
    """The same when a request is sent again, because its answer did not arrive."""


def save(session: ReviewSession, asked: DecisionRequest) -> dict[str, Any]:
    """Returns the changes that would undo it, and how many episodes an undo has `left` alone or found `gone`."""
    if asked.path not in ("", str(session.target.place)):
        raise RobodataError(f"It is about {asked.path}, which is not served now. Review that dataset again.")
    session.refresh()
    changes = _for_all_shown(session, asked.query, asked) if asked.query else asked.changes
    rows = {key: session.row(key) for key in changes if key in session.rows or not asked.only_if}
    applied = {}
    for key, row in rows.items():
        # Without its review.yaml, an episode only seems undecided.
        if row.review_file.obstacle:
            raise RobodataError(row.review_file.obstacle)
        expected = asked.only_if_each.get(key, asked.only_if or asked.seen)
        if _has(row, expected.values) or _has(row, changes[key].values):
            applied[key] = changes[key].values
        elif not asked.only_if:
            raise ConflictError(f"Another tab or an editor has {_what_was_decided(row, changes[key])}")
    return {"undo": session.decide(applied), "left": len(rows) - len(applied), "gone": len(changes) - len(rows)}


def _has(row: Row, fields: Mapping[str, Any]) -> bool:
    pairs = ((getattr(row.decided, name), value) for name, value in fields.items())
    return all(old.split() == new.split() if isinstance(new, str) else old == new for old, new in pairs)


def _for_all_shown(session: ReviewSession, query: Query, asked: DecisionRequest) -> dict[str, DecisionEdit]:
    rows = query.of(session.rows.values())
    if len(rows) != asked.count:
        raise OutdatedError(f"The filter now shows {len(rows):,} episodes. Look again.")
    if asked.digest not in ("", digest_of(rows)) and not all(_has(row, asked.change.values) for row in rows):
        raise OutdatedError("These episodes, or the decisions on them, have changed meanwhile. Look again.")
    return {row.id: asked.change for row in rows}


def _what_was_decided(row: Row, change: DecisionEdit) -> str:
    decided = row.decided
    if labels := [name for name in LABELS if name in change.values]:
        return f"changed the {labels[0]} of {row.source}."
    if change.task is not None:
        return f"changed its task to “{decided.task}”" if decided.task else "removed its corrected task."
    verdict = {"keep": "kept it", "drop": "dropped it", "": "cleared its decision"}[decided.decision]
    return f"{verdict}: “{decided.reason}”" if decided.reason else f"{verdict}."
