"""The layouts that a dataset can be published in. Each is a `Writer`, and has a line in the table below."""

from robodata_pipelines.engine.plan import Writer
from robodata_pipelines.writers.v2 import V2Writer
from robodata_pipelines.writers.v3 import V3Writer

WRITERS: dict[str, Writer] = {writer.name: writer for writer in (V3Writer(), V2Writer())}
