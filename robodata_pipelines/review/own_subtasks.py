"""The subtasks that an episode has before any review, in whichever form its writer stored them."""

from collections.abc import Sequence
from contextlib import closing, suppress

import pyarrow as pa

from robodata_pipelines.dataset.tables import TableReader
from robodata_pipelines.engine.episodes import ReadReport
from robodata_pipelines.review.recorded import NoRecordingError
from robodata_pipelines.review.session import ReviewSession
from robodata_pipelines.review.table import Row
from robodata_pipelines.settings.labels import Subtask


def own_subtasks(session: ReviewSession, row: Row) -> Sequence[Subtask]:
    return []
