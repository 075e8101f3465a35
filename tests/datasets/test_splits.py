"""Which rows are held out, and that a row keeps its split."""

from collections import Counter
from datetime import datetime, timezone

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F

from rec_spark import RecSparkError
from rec_spark.config.data import Split
from rec_spark.lake import splits
from rec_spark.lake.splits import LIST_HASH, ROW_HASH, ROW_ID, SPLIT
from rec_spark.stages.ingest import ingest
from tests.configs import context_of, parts_by_row


def parts(frame):
    return {row.id: row[SPLIT] for row in frame.collect()}


def events(spark, rows):
    timed = [
        (number, user, session, datetime(2025, 3, day, tzinfo=timezone.utc))
        for number, (user, session, day) in enumerate(rows)
    ]
    frame = spark.createDataFrame(timed, "id long, user string, session string, at timestamp")
    return frame.withColumns({ROW_ID: F.xxhash64("id"), ROW_HASH: F.xxhash64("id"), LIST_HASH: F.xxhash64("session")})


def parts_by_time(frame, split):
    cutoffs = splits.time_cutoffs(frame, split, splits.held_out_sizes(split, ()), time="at")
    actual = parts(splits.with_time_split(frame, cutoffs, time="at", whole_lists=False))
    return [actual[row] for row in sorted(actual)]


@pytest.mark.parametrize(
    "split", [Split(method="time", fractions=(0.7, 0.2, 0.1)), Split(method="time", validation="2d", test="1d")]
)
def test_a_split_by_time_holds_out_the_last_days(spark, split):
    frame = events(spark, [("a", "s", day) for day in range(1, 11)])

    assert parts_by_time(frame, split) == ["train"] * 7 + ["validation"] * 2 + ["test"]


@pytest.mark.parametrize(
    ("rows_by_day", "expected"),
    [
        ([7, 7, 5, 1], {"train": 14, "validation": 5, "test": 1}),
        ([10, 10], {"train": 10, "validation": 10}),
        ([19, 1], {"train": 19, "test": 1}),
    ],
)
def test_validation_gets_a_date_where_its_share_lies_within_one(spark, rows_by_day, expected):
    frame = events(spark, [("a", "s", day) for day, count in enumerate(rows_by_day, 1) for _ in range(count)])

    assert Counter(parts_by_time(frame, Split(method="time"))) == expected


@pytest.mark.parametrize(("year", "rows_a_day"), [(2999, 1), (2026, 12)])
def test_a_row_in_the_far_future_does_not_move_a_split_by_time(spark, capsys, year, rows_a_day):
    frame = events(spark, [("a", "s", day) for day in range(1, 11) for _ in range(rows_a_day)] + [("stray", "s", 1)])
    frame = frame.withColumn("at", F.when(F.col("user") == "stray", datetime(year, 1, 1)).otherwise(F.col("at")))

    actual = parts_by_time(frame, Split(method="time", validation="2d", test="1d"))

    assert Counter(actual) == {"train": 7 * rows_a_day, "validation": 2 * rows_a_day, "test": rows_a_day + 1}
    assert "1 rows have a at in the far future" in capsys.readouterr().err


def test_a_split_by_time_of_rows_that_share_one_time_is_refused(spark):
    with pytest.raises(RecSparkError, match="Every row has the same at"):
        parts_by_time(events(spark, [("a", "s", 1)] * 5), Split(method="time"))


def test_last_n_holds_out_each_users_last_rows_but_never_the_first(spark):
    frame = events(
        spark, [("a", "s", 4), ("a", "s", 1), ("a", "s", 3), ("a", "s", 2), ("b", "s", 9), ("c", "s", 1), ("c", "s", 2)]
    )

    actual = parts(
        splits.with_last_rows_held_out(frame, (1, 1), user="user", time="at", whole_lists=False, ties=F.asc(ROW_HASH))
    )

    assert [actual[row] for row in range(7)] == ["test", "train", "validation", "train", "train", "train", "test"]


def test_last_n_holds_out_whole_lists(spark):
    frame = events(spark, [("a", "early", 1), ("a", "late", 2), ("a", "early", 3), ("a", "late", 4)])

    actual = parts(
        splits.with_last_rows_held_out(frame, (0, 1), user="user", time="at", whole_lists=True, ties=F.asc(ROW_HASH))
    )

    assert [actual[row] for row in range(4)] == ["train", "test", "train", "test"]


def click_log(count, *, first=0):
    """Rows of which hundreds agree in `ad`, `slot` and `click`. No config reads `row`, by which the tests know them."""
    generator = np.random.default_rng(first)
    rows = pd.DataFrame({"ad": generator.integers(4, size=count), "slot": generator.integers(2, size=count)})
    return rows.assign(
        click=generator.integers(2, size=count),
        price=generator.integers(100, size=count) / 10,
        site=generator.choice(["a", "b", "c"], count),
        at=1_700_000_000 + np.arange(first, first + count),
        exported="monday",
        row=np.arange(first, first + count),
    )


def clicks_config(folder, source):
    return {
        "name": "clicks",
        "workspace": str(folder / "work"),
        "data": {"source": str(source)},
        "label": {"column": "click"},
        "features": {"categorical": ["ad", "slot"]},
        "model": {"type": "wide_deep"},
    }


def shaped_like(rows, new_rows):
    columns = rows.columns.intersection(new_rows.columns)
    return new_rows[columns].astype({name: str if rows[name].dtype == object else rows[name].dtype for name in columns})


CONFIG_EDITS = [
    {"features.numeric": ["price"]},
    {"features.categorical": ["site", "slot", "ad"]},
    {"features.categorical": ["ad"], "features.numeric": ["slot"]},
    {"features.crosses": [["ad", "site"]]},
    {"label.weight": "price"},
    {"label": {"column": "price", "binarize": 5}},
    {"data.time": "at", "split.method": "random"},
    {"data.where": "site != 'b'"},
    {"data.sample": 0.5},
]
ROW_EDITS = [
    lambda rows: rows.assign(exported="tuesday"),
    lambda rows: rows.drop(columns="exported", errors="ignore").assign(note=rows.row % 7),
    lambda rows: rows[rows.columns[::-1]],
    lambda rows: rows.astype({"ad": float, "click": float}),
    lambda rows: rows.astype({"slot": str, "click": bool}),
    lambda rows: pd.concat([rows, shaped_like(rows, click_log(200, first=len(rows)))]),
]


@pytest.mark.parametrize("seed", range(3))
def test_a_row_keeps_its_split_under_edits_of_the_config_and_the_columns_and_under_growth(spark, tmp_path, seed):
    generator, rows = np.random.default_rng(seed), click_log(1500)
    rows.to_csv(tmp_path / "first.csv", index=False)
    first = parts_by_row(clicks_config(tmp_path, tmp_path / "first.csv"))

    # Each seed takes a third of the config's edits, each beside a random two of the rows' edits.
    for step, edit in enumerate(CONFIG_EDITS[seed::3]):
        for choice in generator.choice(len(ROW_EDITS), 2, replace=False):
            rows = ROW_EDITS[choice](rows)
        source = tmp_path / f"{step}.{['csv', 'parquet', 'delta'][(seed + step) % 3]}"
        if source.suffix == ".delta":
            spark.createDataFrame(rows).coalesce(1).write.format("delta").save(str(source))
        else:
            getattr(rows, f"to_{source.suffix[1:]}")(source, index=False)

        edited = parts_by_row(clicks_config(tmp_path, source), edit)

        common = edited.keys() & first.keys()
        assert len(common) > 600
        assert {row: edited[row] for row in common} == {row: first[row] for row in common}, edit
    assert Counter(first.values()) == pytest.approx({"train": 1200, "validation": 150, "test": 150}, abs=45)


def test_appended_files_get_the_splits_and_the_sample_of_one_reading(spark, tmp_path):
    (tmp_path / "in").mkdir()
    settings = clicks_config(tmp_path, tmp_path / "in")
    for night in range(2):
        click_log(400 + 300 * night, first=1000 * night).to_csv(tmp_path / f"in/{night}.csv", index=False)
        appended = parts_by_row(settings)

    assert ingest(context_of(settings)).sources["train"].table.version == 1
    assert appended == parts_by_row(settings | {"name": "at_once"})
    sample = parts_by_row(settings, {"data.sample": 0.3})
    assert sample.items() <= appended.items()
    assert len(sample) == pytest.approx(330, abs=45)


def test_rows_with_the_same_split_key_stay_together_whatever_else_changes(spark, tmp_path):
    rows = click_log(600).assign(request=lambda rows: rows.row // 3)
    rows.to_csv(tmp_path / "a.csv", index=False)
    rows.assign(click=1 - rows.click, ad=7).sample(frac=1, random_state=0).to_parquet(tmp_path / "b.parquet")

    first, second = (
        parts_by_row(clicks_config(tmp_path, tmp_path / name), {"split.key": "request", "name": name})
        for name in ("a.csv", "b.parquet")
    )

    assert first == second
    assert all(first[row] == first[row // 3 * 3] for row in first)
    assert len(set(first.values())) == 3


def test_a_list_stays_whole_unless_its_group_is_a_feature(spark, tmp_path):
    rows = click_log(1200).assign(user=lambda rows: rows.row % 30)
    rows.to_csv(tmp_path / "a.csv", index=False)

    def splits_of_a_user(features):
        edits = {"label.group": "user", "features.categorical": features}
        actual = pd.Series(parts_by_row(clicks_config(tmp_path, tmp_path / "a.csv"), edits))
        return actual.groupby(actual.index % 30).nunique()

    assert splits_of_a_user(["ad"]).max() == 1
    assert splits_of_a_user(["user", "ad"]).min() > 1
