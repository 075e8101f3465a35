"""The state against plain loops, any batching of its events against one batch, and a served model that follows it."""

import logging
import os
import shutil
import threading
import time
from contextlib import suppress
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.features.event_kinds import EventKinds
from rec_spark.lake.frames import from_arrow_table
from rec_spark.lake.spark_versions import to_arrow_table
from rec_spark.past.events import Events
from rec_spark.past.state_building import as_state_events, build_state, write_base
from rec_spark.state.counting import EVENTS
from rec_spark.state.live import Follower, LiveManifest, LiveReader
from rec_spark.state.state import State
from rec_spark.state.writing import LiveWriter
from tests.states import SETTINGS, events_of, positions_of, state_of

USERS, ITEMS = 5, 12
WITH_KINDS = SETTINGS.model_copy(
    update={"kinds": EventKinds(column="kind", target="buy", weights={"buy": 1, "view": 0.25})}
)


def random_events(seed, count=200):
    """Many share a second, and a few are equal."""
    generator = np.random.default_rng(seed)
    columns = {"user": USERS, "item": ITEMS, "second": 150}
    rows = pd.DataFrame({name: generator.integers(size, size=count) for name, size in columns.items()})
    return rows.assign(second=1000 + rows.second, kind=generator.choice(["buy", "view"], count))


def assert_same_state(state, expected):
    own, other = positions_of(state, range(ITEMS)), positions_of(expected, range(ITEMS))
    users = pa.array(list(map(str, range(USERS))))
    assert (state.clock, state.event_count) == (expected.clock, expected.event_count)
    assert state.events_of(users)[1].drop_columns("step") == expected.events_of(users)[1].drop_columns("step")
    np.testing.assert_array_equal(state.first[own], expected.first[other])
    np.testing.assert_allclose(state.sums[..., own], expected.sums[..., other], rtol=1e-6)
    np.testing.assert_allclose(
        state.pairs_of(own).toarray()[:, own], expected.pairs_of(other).toarray()[:, other], atol=1e-3
    )


def writer_on(rows, folder, state_settings=SETTINGS):
    base = state_of(rows, folder, state_settings).segments[0].folder
    LiveWriter(str(folder)).publish(LiveManifest(base=os.path.basename(base), built_from=""))
    return LiveWriter(str(folder))


def test_counts_and_pairs_equal_plain_loops(tmp_path):
    rows = random_events(0).assign(second=np.arange(200))
    worths, counts, pairs = {"buy": 1, "view": 0.25}, np.zeros((2, ITEMS)), np.zeros((ITEMS, ITEMS))
    for _, own in rows.groupby("user"):
        events = list(own.itertuples())
        for place, event in enumerate(events):
            counts[int(event.kind == "view"), event.item] += 0.5 ** ((199 - event.second) / 100)
            for earlier in (each for each in events[max(place - 20, 0) : place] if each.item != event.item):
                weight = (worths[event.kind] * worths[earlier.kind]) ** 0.5 * 0.5 ** ((199 - event.second) / 500)
                pairs[[event.item, earlier.item], [earlier.item, event.item]] += weight

    state = state_of(rows, tmp_path, WITH_KINDS)

    at = positions_of(state, range(ITEMS))
    np.testing.assert_allclose(state.counts(100)[:, at], counts)
    np.testing.assert_allclose(state.pairs_of(at).toarray()[:, at], pairs, rtol=1e-5)


class Killed(BaseException):
    pass


@settings(max_examples=25)
@given(seed=st.integers(0, 10**6), kills=st.lists(st.integers(0, 14), min_size=1, max_size=8))
def test_any_batching_with_repeats_and_kills_ends_in_the_state_of_one_batch(tmp_path_factory, seed, kills):
    """The events come in no order. Each batch is killed at one of its writes, and is then sent again."""
    folder, generator, rows = tmp_path_factory.mktemp("live"), np.random.default_rng(seed), random_events(seed)
    writer, atomic_write = writer_on(rows[:30], folder, WITH_KINDS), storage.atomic_write
    cuts = [30, *np.sort(generator.integers(30, 200, len(kills) - 1)), 200]

    def take(writer, batch):
        writer.add(events_of(batch))
        writer.compact()
        writer.remove_unused()

    for start, stop, fatal_write in zip(cuts, cuts[1:], kills, strict=False):
        batch = pd.concat([rows[start:stop], rows[:stop].sample(5, random_state=seed)])
        outcomes = [*[mock.DEFAULT] * fatal_write, Killed, *[Killed] * 20]
        with mock.patch.object(storage, "atomic_write", wraps=atomic_write, side_effect=outcomes), suppress(Killed):
            take(writer, batch)
        take(writer := LiveWriter(str(folder)), batch)

    assert_same_state(
        LiveReader(str(folder)).read().state, state_of(rows, tmp_path_factory.mktemp("whole"), WITH_KINDS)
    )
    assert {each.name for each in folder.iterdir() if each.is_dir()} == writer.manifest.folders


def test_a_replay_has_at_each_step_the_state_of_the_events_so_far(tmp_path):
    rows = random_events(1).assign(step=lambda rows: np.maximum((rows.second - 1080) // 20, 0))
    state = state_of(rows, tmp_path, WITH_KINDS)

    for step in range(4):
        expected = state_of(rows[rows.step <= step].assign(step=0), tmp_path, WITH_KINDS)
        assert_same_state(state.through(step), expected)


@pytest.mark.core
def test_sparks_tasks_build_in_shards_the_state_that_one_process_does(spark, tmp_path, monkeypatch, in_tasks):
    monkeypatch.setattr("rec_spark.past.state_building._EVENTS_PER_SHARD", 30)
    rows, folder = random_events(2), str(tmp_path / "sharded")

    write_base(from_arrow_table(spark, events_of(rows)), WITH_KINDS, folder, clock=int(rows.second.max()) * 10**6)

    assert len(State.open(folder).segments[0].user_parts) > 1
    assert_same_state(State.open(folder), state_of(rows, tmp_path, WITH_KINDS))


def test_many_small_batches_leave_few_increments(tmp_path):
    rows = random_events(3, 74).assign(second=np.arange(74))
    writer = writer_on(rows[:10], tmp_path)

    for start in range(10, 74):
        writer.add(events_of(rows[start : start + 1]))
        writer.compact()

    assert writer.state.event_count == 74
    assert len(writer.manifest.increments) <= 6


@pytest.mark.parametrize(
    "stray", [1000 + 200 * 86_400, int(time.time()) + 3600, 2**33], ids=["far_ahead", "after_now", "centuries_ahead"]
)
def test_an_event_from_a_wrong_clock_does_not_age_the_others(tmp_path, stray):
    writer = writer_on(random_events(4), tmp_path)
    before = writer.state

    writer.add(events_of(pd.DataFrame({"user": [0], "item": ["stray"], "second": [stray]})))

    assert (writer.state.clock, writer.state.event_count) == (before.clock, before.event_count + 1)


def test_requests_during_swaps_each_see_a_whole_state(tmp_path, monkeypatch):
    monkeypatch.setattr("rec_spark.state.live._SECONDS_BETWEEN_LOOKS", 0)
    writer = writer_on(pd.DataFrame({"user": [0], "item": [0], "second": [0]}), tmp_path)
    follower, seen = Follower(writer.state, str(tmp_path)), set()

    def write():
        for batch in range(20):
            writer.add(events_of(pd.DataFrame({"user": 0, "item": range(10), "second": 1 + batch})))
            writer.compact()
            writer.remove_unused()

    writing = threading.Thread(target=write)
    writing.start()
    while writing.is_alive():
        state = follower.current().state
        seen.add((state.event_count, round(state.counts(None).sum()), len(state.events_of(pa.array(["0"]))[0])))
    follower.catch_up()

    assert len(seen) > 2
    assert seen <= {(count, count, count) for count in range(1, 202, 10)}
    assert follower.current().state.event_count == 201


def test_a_state_that_cannot_be_reached_leaves_the_last_one_served_and_its_age_logged(tmp_path, caplog):
    rows = random_events(5)
    follower = Follower(state_of(rows[:10], tmp_path / "own"), str(tmp_path / "live"))
    count = writer_on(rows, tmp_path / "live").state.event_count
    follower.catch_up()
    shutil.rmtree(tmp_path / "live")

    with caplog.at_level(logging.WARNING, "rec_spark.live"):
        follower.catch_up()

    assert follower.current().state.event_count == count
    assert len(follower.current().state.events_of(pa.array(list("01234")))[0]) == count
    assert "its newest event is" in caplog.text


def test_a_model_that_is_newer_than_the_stream_serves_its_own_past(tmp_path):
    rows = random_events(6).sort_values("second")
    own = state_of(rows, tmp_path / "own")
    writer_on(rows[:100], tmp_path / "live")

    assert Follower(own, str(tmp_path / "live")).current().state is own


def test_equal_events_count_once_if_they_have_a_user_and_each_if_they_have_none(spark, tmp_path):
    rows = [(None, "hit")] * 3 + [("", "hit"), ("ann", "own"), ("ann", "own")]
    frame = spark.createDataFrame(rows, "user string, item string").withColumn("at", F.timestamp_seconds(F.lit(5)))
    events = Events(frame, "user", "item", "at", F.lit(1.0))

    build_state(events, SETTINGS, str(tmp_path / "base"))

    state = State.open(str(tmp_path / "base"))
    assert dict(zip(state.items.ids.to_pylist(), state.counts(None)[0], strict=True)) == {"hit": 4, "own": 1}
    again = to_arrow_table(as_state_events(events, SETTINGS, newest=2**62)).cast(EVENTS)
    assert state.add(again, str(tmp_path / "increment")) is state


def test_a_request_may_spell_a_whole_number_with_a_point_and_stored_spellings_stay_apart(tmp_path):
    settings = SETTINGS.model_copy(update={"verbatim": ("user", "item")})
    rows = pd.DataFrame({"user": ["7", "8.0", "7"], "item": ["1", "2.0", "3"], "second": [1, 2, 3]})
    later = pd.DataFrame({"user": ["9"], "item": ["3.0"], "second": [4]})
    state = state_of(rows, tmp_path, settings).add(events_of(later), str(tmp_path / "increment"))

    asked = pa.array(["1.0", "2", "3", "3.0", "4.0", None])
    positions = state.items.positions_of(asked)
    users, events = state.events_in_any_spelling(pa.array(["8", "6.0", None, "7.0", "9"]))

    assert state.items.ids.take(positions[:4]).to_pylist() == ["1", "2.0", "3", "3.0"]
    assert positions[4:].tolist() == [-1, -1]
    assert len(state.with_items(asked).items) == 5
    assert list(zip(users, events["item"].to_pylist(), strict=True)) == [(0, "2.0"), (3, "1"), (3, "3"), (4, "3.0")]
