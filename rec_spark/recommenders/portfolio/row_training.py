"""Trying the members that score rows, on bounded samples of the encoded table, and storing those that are chosen."""

import math
import time
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec

import numpy as np

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.config.model import ROW_MEMBERS
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.features import layout
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.lake.encoded_table import partition_row_groups
from rec_spark.members.portfolio import NETWORK
from rec_spark.members.row_blend import BLEND_FILE, ROW_MEMBER_CLASSES, RowBlend, RowValidation, read_row_members
from rec_spark.members.row_member import RowMember, RowSample
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.runtime import Runtime
from rec_spark.tasks import task_for
from rec_spark.tasks.task import ScoringTask
from rec_spark.workspace.contest import Blended, Contest
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import PrepareManifest


def blend_rows(
    context: Context, config: RecommenderConfig, prepared: PrepareManifest, contest: Contest, parent: Bundle | None
) -> Blended:
    """With the `parent` of a warm start, only its members are fitted."""
    portfolio, features = config.portfolio, StoredRecommender(contest.without_network).features
    assert portfolio is not None
    training, held_out = _samples(context, prepared, features)
    task = task_for(config.model.loss, has_lists=config.task.has_lists, labels=features.labels)
    assert isinstance(task, ScoringTask) and training is not None
    sample = held_out or training
    validation = RowValidation(sample, task, prepared.label, config.monitor)
    places = sample.place_matrix(features)
    members: dict[str, RowMember] = {}
    outputs: dict[str, np.ndarray] = {}

    def attempt(name: str) -> tuple[float, float]:
        if name == NETWORK:
            from rec_spark.serving.scorer import Scorer

            scorer = Scorer(contest.train_network(), Runtime())
            predict, effects = scorer.stored_outputs, scorer.position_effects if features.positions else None
        else:
            members[name] = ROW_MEMBER_CLASSES[name].fit(features, training, held_out, {})
            predict, effects = members[name].outputs, members[name].arrays["places"]
        started = time.perf_counter()
        values = np.concatenate(
            [predict(*each) for each in layout.in_batches(sample.encoded, features, sample.count, 4096)]
        )
        seconds_each = (time.perf_counter() - started) / sample.count
        outputs[name] = values + places @ effects if features.positions else values
        return validation.figure(outputs[name]) if held_out else math.nan, seconds_each

    earlier = (
        RowBlend.read_if_present(storage.join(parent.selection, BLEND_FILE)) if parent and parent.selection else None
    )
    # Only a retriever can search a catalogue, so a model that has sides keeps its network for `recommend`.
    needs_network = portfolio.may_have_network and config.model.retrieval_sides() is not None
    for name, shown in {**{each: each for each in ROW_MEMBERS}, NETWORK: portfolio.NETWORK}.items():
        is_kept = earlier is None or name in earlier.weights or (name == NETWORK and needs_network)
        if shown in portfolio.named_members or (not portfolio.named_members and is_kept):
            is_missing = name == "lightgbm" and find_spec("lightgbm") is None
            unsuited = "LightGBM is not installed. It comes with rec_spark's `trees` extra" if is_missing else None
            contest.attempt(shown, partial(attempt, name), config.monitor.name, unsuited=unsuited)
    contest.require_any()
    if held_out:
        blend, blend_figure = validation.choose(outputs)
    else:
        blend, blend_figure = RowBlend.of_one(list(outputs)[-1], training.labels.shape[1]), None
    _write(contest.folder, blend, members)
    spreads = {name: float(np.std(outputs[name] * weights, axis=0).mean()) for name, weights in blend.weights.items()}
    total = sum(spreads.values())
    shares = {
        portfolio.NETWORK if name == NETWORK else name: spread / total if total else 1.0
        for name, spread in spreads.items()
    }
    uses_network = NETWORK in blend.weights or (needs_network and NETWORK in outputs)
    return Blended(contest.leaderboard(config.monitor.name, shares, blend_figure), uses_network)


def refit_rows(
    context: Context, all_rows: PrepareManifest, chosen: StoredRecommender, blend: RowBlend, folder: str
) -> None:
    """Fit the chosen members again on all the rows, with the settings that validation chose."""
    features = FittedFeatures.read(context.path(all_rows.features, FILE_NAME))
    training, _ = _samples(context, all_rows, features)
    assert training is not None
    earlier = read_row_members(str(chosen.bundle.selection), blend, chosen.features)
    _write(
        folder, blend, {name: member.fit(features, training, None, member.settings) for name, member in earlier.items()}
    )


def _samples(context: Context, prepared: PrepareManifest, features: FittedFeatures) -> list[RowSample | None]:
    groups = partition_row_groups(context.resolved(prepared.table))
    return [RowSample.read(groups.get(name, ()), features, prepared.label) for name in ("train", "validation")]


def _write(folder: str, blend: RowBlend, members: Mapping[str, RowMember]) -> None:
    for name in members.keys() & blend.weights.keys():
        members[name].write(storage.join(folder, name))
    blend.write(storage.join(folder, BLEND_FILE))
