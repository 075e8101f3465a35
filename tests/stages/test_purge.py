"""The decisions of `forget` and of its purge, without a trained model."""

from dataclasses import replace
from types import SimpleNamespace

import pyarrow as pa
import pytest
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from rec_spark import RecSparkError
from rec_spark.config.features import Categorical
from rec_spark.datasets.forgotten import forgotten_in, record, traces_since, without_forgotten
from rec_spark.features.fitted import FILE_NAME, FittedFeatures, IdFeature
from rec_spark.features.traces import Traces
from rec_spark.serving.erasing import Eraser
from rec_spark.stages.erased_models import erased_copy
from rec_spark.stages.erasure import forget
from rec_spark.stages.erasure.artifacts import delete_reports
from rec_spark.stages.erasure.mentions import Overlap, _overlap, holds_same_ids
from rec_spark.stages.erasure.targets import Inventory, Run, Version, purge_targets
from tests.configs import context_of, ratings_config

OLD = Version("1", holds_ids=True, has_alias=False, mlflow_run="trained", logged_model="m-1")
NEW = Version("2", holds_ids=False, has_alias=True, mlflow_run="erased", logged_model="m-2")


def test_a_version_with_the_ids_goes_with_its_model_and_its_run():
    targets = purge_targets(Inventory([OLD, NEW], logged_models={"m-2": "erased"}))

    assert targets[:3] == ([OLD], {"m-1"}, {"trained"})


def test_a_model_that_was_logged_and_never_registered_goes():
    targets = purge_targets(Inventory([NEW], logged_models={"m-2": "erased", "m-3": "killed"}))

    assert targets[:3] == ([], {"m-3"}, {"killed"})


def test_an_mlflow_run_stays_while_a_kept_version_has_it():
    assert purge_targets(Inventory([OLD, NEW._replace(mlflow_run="trained")])).mlflow_runs == set()


def test_a_run_goes_before_its_features_unless_both_are_known_to_be_clean():
    runs = {
        "runs/of-held": Run("features/held", attempts={"attempts/a.json": "tracked"}),
        "runs/holding": Run("features/clean", holds_ids=True),
        "runs/killed": Run(None),
        "runs/clean": Run("features/clean"),
    }

    targets = purge_targets(Inventory(features={"features/held": True, "features/clean": False}, runs=runs))

    removed_runs = ["runs/of-held", "runs/holding", "runs/killed"]
    assert targets.paths == ["attempts/a.json", *removed_runs, "runs/clean/failures", "features/held"]
    assert targets.mlflow_runs == {"tracked"}


def test_only_the_pinned_tables_and_what_an_alias_needs_from_before_its_refit_stay():
    champion = NEW._replace(before_refit=["carried/needed/weights"])
    inventory = Inventory(
        [champion],
        carried=["carried/needed", "carried/other"],
        tables=["tables/raw", "tables/encoded"],
        pinned_tables=["tables/raw"],
    )
    without_alias = replace(inventory, versions=[champion._replace(has_alias=False)])

    assert purge_targets(inventory).paths == ["carried/other", "tables/encoded"]
    assert "carried/needed" in purge_targets(without_alias).paths


@pytest.mark.parametrize(
    ("other", "overlap", "expected"),
    [
        ("movieId", Overlap(values=100, shared=100, spacing=1), False),
        ("friend_user_id", Overlap(values=100, shared=100, spacing=1), True),
        ("referrer", Overlap(values=100, shared=90, spacing=None), True),
        ("referrer", Overlap(values=100, shared=90, spacing=10**6), True),
        ("genre", Overlap(values=100, shared=9, spacing=None), False),
        ("colour", Overlap(values=2, shared=2, spacing=None), False),
    ],
)
def test_another_column_holds_the_same_ids_only_if_chance_cannot_explain_their_overlap(other, overlap, expected):
    assert holds_same_ids("userId", other, overlap) == expected


def test_serial_numbers_are_told_by_their_spacing_despite_an_outlier(spark):
    users, movies = (
        spark.createDataFrame([(str(id_),) for id_ in ids], "value string")
        for ids in ([*range(40), 999_999_999], range(30, 50))
    )

    assert _overlap(users, movies) == (20, 10, pytest.approx(1, abs=0.1))


def recorded(context, ids, mentions=None, separators=None):
    ids, mentions = ({name: pa.array(values) for name, values in each.items()} for each in (ids, mentions or {}))
    return record(context, ids, mentions, Traces.of(ids | mentions), separators=separators or {}, verbatim=())


def test_an_id_is_taken_out_of_the_lists_that_mention_it_and_the_same_number_elsewhere_stays(spark, tmp_path):
    context = context_of(ratings_config(tmp_path))
    recorded(context, {"userId": ["7"]}, {"friends": ["7"], "fans": ["7"]}, {"friends": "|"})
    rows = [(7, 1, "1", [1]), (1, 7, "7|70", [7, 70]), (2, 7, "['7', '3']", [3]), (3, 2, "7", None)]
    frame = spark.createDataFrame(rows, "userId long, movieId long, friends string, fans array<long>")

    kept = sorted(map(tuple, without_forgotten(context, frame).collect()))

    assert kept == [(1, 7, "70", [70]), (2, 7, "3", [3]), (3, 2, None, None)]


def test_a_model_is_checked_only_for_the_ids_that_were_forgotten_after_it(tmp_path):
    context = context_of(ratings_config(tmp_path))
    first, second, again = (recorded(context, {"userId": [id_]}) for id_ in ("7", "8", "8"))

    (later,) = traces_since(context, first.fingerprint)

    assert later.is_id("userId", pa.array(["7", "8", "8.0", None])).tolist() == [False, True, True, False]
    assert (len(traces_since(context, None)), traces_since(context, second.fingerprint), again) == (2, [], second)


def test_a_version_is_refused_until_the_ids_of_a_record_without_traces_are_given_again(tmp_path):
    context = context_of(ratings_config(tmp_path))
    context.tracking = SimpleNamespace(aliases=dict)
    untraced = recorded(context, {"userId": ["7"]}).model_copy(update={"requests": ()})
    untraced.write(context.path("forgotten/forgotten.json"))
    model = SimpleNamespace(version="1", folder="served/old", lineage=SimpleNamespace(forgotten=None))

    with pytest.raises(RecSparkError, match="Run `rec-spark forget` once more"):
        erased_copy(context, model)
    recorded(context, {"userId": ["7", "8"]})

    assert erased_copy(context, model) is model
    assert not forgotten_in(context).untraced_files


@pytest.mark.parametrize(("column", "expected"), [("userId", True), ("movieId", False)])
def test_a_model_that_hashes_a_column_counts_as_holding_its_ids(tmp_path, column, expected):
    hashed = IdFeature.declared_by(Categorical(column="userId", hash_buckets=100))
    FittedFeatures(ids=(hashed,), numeric=()).write(str(tmp_path / FILE_NAME))

    assert Eraser([Traces.of({column: pa.array(["7"])})], {}).is_in(str(tmp_path)) == expected


def test_a_report_that_the_store_does_not_delete_is_emptied(tmp_path, monkeypatch):
    context = context_of(ratings_config(tmp_path))
    context.tracking.client.log_text(context.tracking.start_run({"name": "movies"}), "Ann", "report.html")
    monkeypatch.delattr(LocalArtifactRepository, "delete_artifacts")

    assert delete_reports(context) == []
    assert [path.read_text() for path in tmp_path.rglob("report.html")] == [""]


def test_an_empty_column_beside_the_ids_is_passed_over_and_a_filled_one_is_refused(spark, tmp_path):
    context, ids = context_of(ratings_config(tmp_path)), tmp_path / "ids.csv"

    ids.write_text("userId,\n7,\n")
    assert forget._read_ids(context, str(ids), None, frozenset()) == {"userId": pa.array(["7"])}

    ids.write_text("userId,email\n7,a@example.com\n")
    with pytest.raises(RecSparkError, match="has email, but each column must hold ids"):
        forget._read_ids(context, str(ids), None, frozenset())
