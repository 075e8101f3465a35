"""Measuring audiences: of the users known at the start of a held-out split, who takes each popular item in it."""

from dataclasses import replace

import numpy as np
from pyspark.sql import functions as F
from scipy import sparse

from rec_spark.config.features import History
from rec_spark.lake.arrow import with_positional_names
from rec_spark.lake.columns import as_text
from rec_spark.lake.spark_versions import to_arrow_table
from rec_spark.members.choosing import ndcgs
from rec_spark.members.kernels import best_positions
from rec_spark.members.queries import Queries, events_in_state
from rec_spark.past.profiles import user_profiles
from rec_spark.recommenders.evaluation.problem import ListProblem
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.list_requests import ListOptions
from rec_spark.serving.runtime import SEEN

_ITEMS = 500
_MOST_USERS = 50_000


def measure_audiences(problem: ListProblem, model: StoredRecommender, name: str) -> dict[str, dict[str, float]]:
    """The baseline gives every item the busiest users. Both are measured on the driver, on a sample of the users."""
    held_out, user = problem.held_out, model.user
    cutoff, repeats = held_out.config.evaluate.cutoffs[0], held_out.config.data.repeats
    history = model.history if History.NAME in model.query_columns else None
    profiles = user_profiles(problem.earlier, model.query_columns, history=history).drop(SEEN)
    sample = profiles.orderBy(F.xxhash64(as_text(profiles, user))).limit(_MOST_USERS)
    table = to_arrow_table(with_positional_names(sample, sample.columns))
    users = {each: values.combine_chunks() for each, values in zip(sample.columns, table.columns, strict=True)}
    maker = problem.with_state(model).list_maker()()
    state, kinds = maker.own_state, maker.own_state.settings.kinds
    asked = np.argsort(-state.counts(None)[0], kind="stable")[: min(_ITEMS, state.is_known.sum())]

    def taken_through(step: int) -> sparse.csr_matrix:
        events = events_in_state(state, kinds, *replace(state, step=step).events_of(users[user]))
        return Queries(state, kinds, table.num_rows, events).matrix(events, events.kinds == 0)

    before = taken_through(0)
    had = before[:, asked].toarray().T > 0
    wanted = ((taken_through(problem.steps.count) - before)[:, asked].toarray().T > 1e-6) & (repeats | ~had)
    if not (has_buyers := wanted.any(axis=1)).any():
        return {}
    found = maker.audience(users, state.items.ids.take(asked), ListOptions(cutoff, keep_seen=repeats))
    hits = {name: np.zeros((len(asked), cutoff), bool)}
    hits[name][found.queries, found.ranks - 1] = wanted[found.queries, found.positions]
    activity = np.where(had & (not repeats), -np.inf, np.asarray(before.sum(axis=1)).T)
    hits["baseline"] = np.take_along_axis(wanted, best_positions(activity, cutoff), 1)
    return {
        method: {
            f"audience_ndcg_at_{cutoff}": float(ndcgs(each[has_buyers], wanted.sum(axis=1)[has_buyers], cutoff).mean())
        }
        for method, each in hits.items()
    }
