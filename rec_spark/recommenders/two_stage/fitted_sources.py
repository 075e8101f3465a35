"""Fitting, at one cut-off, the sources of candidates that are members with weights."""

from collections.abc import Sequence

from rec_spark import storage
from rec_spark.config.candidates import FITTED_TYPES
from rec_spark.errors import RecSparkError
from rec_spark.features.event_kinds import ONE_KIND
from rec_spark.features.fitted import IdFeature
from rec_spark.features.fitted_candidates import ITEM_STATE, FittedCandidates
from rec_spark.members import content
from rec_spark.members.member import ItemColumns
from rec_spark.members.portfolio import default_settings, member_folder
from rec_spark.past.state_building import build_state, state_settings
from rec_spark.recommenders.fitting.members import MemberFitter
from rec_spark.recommenders.lists.states import copy_without_users, write_item_features
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.state.state import State


def write_fitted_sources(
    candidates: FittedCandidates,
    features: Sequence[IdFeature],
    past: PointInTime,
    *,
    half_life: int,
    folder: str,
    scratch: str,
) -> None:
    """Store each member in `folder`, with a state that has the items and no user. `features` are the ranker's."""
    events, kinds = past.events, candidates.kinds or ONE_KIND
    build_state(events, state_settings(events, past.ingested.id_forms, half_lives=(half_life,), kinds=kinds), scratch)
    write_item_features([candidates.item, *candidates.content_columns], events, scratch)
    state = State.open(scratch)
    if candidates.of_kind("content") and len(state.items) > content.MAX_ITEMS:
        raise RecSparkError(
            f"`content` compares up to {content.MAX_ITEMS:,} items, and there are {len(state.items):,}. "
            "Give a `two_tower` source the items' features in its place."
        )
    fitter = MemberFitter(
        events.frame.sparkSession,
        state,
        f"{scratch}/fitting",
        ItemColumns(candidates.item, [state.segments[0].item_features]),
        content.content_features(features, candidates.content_columns),
    )
    for kind in filter(candidates.of_kind, FITTED_TYPES):
        fitter.fit(default_settings(kind, half_life), member_folder(folder, kind))
    copy_without_users(scratch, storage.join(folder, ITEM_STATE))
    storage.remove(scratch)
