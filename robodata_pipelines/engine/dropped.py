"""What becomes of the episodes that a review had dropped at the build before."""

from collections.abc import Iterator

from robodata_pipelines.engine.offer import Offer
from robodata_pipelines.engine.order import EpisodeOrder
from robodata_pipelines.manifest.records import Manifest, Reviewed
from robodata_pipelines.remarks import Remark, warning


def reviewed_now(previous: Manifest | None, offer: Offer, order: EpisodeOrder) -> Reviewed:
    """One whose recording is archived stays listed for as long as its decision stands."""
    now = offer.reviewed + order.reviewed
    listed = {one.identity for one in now.dropped}
    others = [one for one in previous.reviewed.dropped if one.identity not in listed] if previous else []
    decided = offer.review.by_episode({one.source: one.identity for one in others if offer.settings.keep_missing})
    return now + Reviewed(
        tuple(one for one in others if one.source in decided and decided[one.source].decision == "drop")
    )


def returned(previous: Manifest | None, offer: Offer, order: EpisodeOrder) -> Iterator[Remark]:
    """A file that was moved away from its review.yaml must not bring a bad episode back in silence."""
    dropped = {one.identity for one in previous.reviewed.dropped} - {""} if previous else set()
    # An episode of one of our datasets has been reported by that dataset's build.
    new = [seat.episode for seat in order.seats if seat.episode and not seat.old and not seat.episode.lineage.original]
    decided = offer.review.by_episode({one.source: one.lineage.identity for one in new}) if dropped else {}
    if back := [one.source for one in new if one.lineage.identity in dropped and one.source not in decided]:
        yield warning("undropped", "A review had dropped it, but no decision does now, so it is back.", back)
