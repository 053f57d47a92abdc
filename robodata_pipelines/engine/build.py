"""The one way in which every output is built: list the source, plan and check each output, make the parts, commit."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from robodata_pipelines.engine.commit import DamageFoundError
from robodata_pipelines.engine.earlier import EarlierBuilds
from robodata_pipelines.engine.output import OptionalUnreadableError, Output, OutputBuild
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.engine.run import RunOptions
from robodata_pipelines.engine.source import Source, SourceContext, SourceEpisodes
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.manifest.integrity import check_apart, refuse_foreign
from robodata_pipelines.manifest.root import PublishedSchema
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.recordings.mapping.candidates import LEFT_OUT
from robodata_pipelines.recordings.mapping.columns import FourthChannelVariesError
from robodata_pipelines.recordings.mapping.sampling import fourth_varies
from robodata_pipelines.storage.places import open_store
from robodata_pipelines.workers.pools import open_workers


@contextmanager
def fewer_collections() -> Iterator[None]:
    """The entries of all episodes live to the end. Searching them for cycles would take a fifth of an append's time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 50_000), thresholds[1], max(thresholds[2], 10_000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


Divide = Callable[[SourceEpisodes, Sequence[Snapshot | None]], Sequence[SourceEpisodes]]
"""Takes a source's episodes and what is published at each output, and gives the episodes for each."""


@fewer_collections()
def build(
    source: Source, outputs: Sequence[Output], run: RunOptions, divide: Divide = lambda listed, _: [listed]
) -> list[BuildResult]:
    """Publishes the source's episodes at each output. A later output for which there is none gets no result."""
    stores = []
    for output in outputs:
        for location in source.locations:
            check_apart(location, output.location)
        stores.append(open_store(output.location))
        refuse_foreign(stores[-1])
    with ExitStack() as stack:
        # A dry run leaves nothing beside a folder that does not exist yet.
        for store in (store for store in stores if not run.dry_run or store.current()):
            stack.enter_context(store.locked(run.progress))
        workers = stack.enter_context(open_workers(run.workers, run.scheduler, *source.locations))
        if workers.is_remote:
            probes = [] if run.dry_run else [stores[0].cache / "seen-by-workers"]
            for probe in probes:
                probe.write_bytes(b"")
            workers.check_access(*source.locations, *probes)
        builds = [OutputBuild(source, *pair, workers, run) for pair in zip(outputs, stores, strict=True)]
        context = SourceContext.of(builds[0].previous, workers, builds[0].cache, run.force)
        snapshots = [snapshot for output in builds if (snapshot := output.snapshot)]
        entries = [entry for snapshot in snapshots for entry in snapshot.entries if not entry.is_repeat]
        earlier = EarlierBuilds.of([snapshot.root for snapshot in snapshots], entries)
        context = replace(context, earlier=earlier, published=snapshots)
        # An attempt may find out something that the plan did not know. What it has made is kept for the next.
        while True:
            if source.reopen():
                continue
            try:
                listed = source.list_episodes(context)
                return _attempt(builds, divide(listed, [output.snapshot for output in builds]), run)
            except DamageFoundError:
                schema = listed.schema
            except FourthChannelVariesError as error:
                schema = _with_fourth_channel(listed.schema, str(error))
            except OptionalUnreadableError as error:
                left_out = {LEFT_OUT + name: "it cannot be read in some episodes" for name in error.args}
                schema = replace(listed.schema, choices=listed.schema.choices | left_out)
            except (RobodataError, OSError):
                if not source.reopen():
                    raise
                schema = context.schema
            context = replace(context, schema=schema)


def _attempt(builds: Sequence[OutputBuild], shares: Sequence[SourceEpisodes], run: RunOptions) -> list[BuildResult]:
    """All are made before any is committed. One that gives episodes to another is committed first, or both wait."""
    first, *others = builds
    if not first.plan(shares[0]):
        return [first.unchanged()]
    others = [other for other, share in zip(others, shares[1:], strict=True) if other.plan(share) or other.changes]
    if not (run.dry_run or first.make()):
        return [first.unchanged()]
    ready = [other for other in others if other.can_go_on and (run.dry_run or other.make())]
    if waiting := [other for other in others if other.gives_episodes and other not in ready]:
        return [first.unchanged(waiting[0]), *(other.unchanged() for other in others)]
    early = [first.finish(is_last=False)] if first.gives_episodes else []
    results = [other.finish() if other in ready else other.unchanged() for other in others]
    return [*(early or [first.finish()]), *results]


def _with_fourth_channel(schema: PublishedSchema, key: str) -> PublishedSchema:
    members = {name: _with_fourth_channel(member, key) for name, member in schema.members.items()}
    return replace(schema, choices=fourth_varies(schema.choices, key), members=members)
