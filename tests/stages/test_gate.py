"""Two models are compared on rows that neither trained on. `test_verdict.py` has what follows from the figures."""

import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from rec_spark import Pipeline
from rec_spark.family import family_of
from rec_spark.stages.evaluate import evaluate
from rec_spark.stages.gate import decide_promotion
from rec_spark.stages.ingest import ingest
from rec_spark.stages.prepare import prepare
from rec_spark.stages.versions import tag_value
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.synthetic.series import generate_demand
from rec_spark.synthetic.shop import generate_shop
from rec_spark.workspace.manifests import EvaluateManifest, IngestManifest, PrepareManifest, TrainManifest
from rec_spark.workspace.model_copies import find_model
from tests.configs import compare_with_itself, context_of, parts_by_row, ratings_config
from tests.ranks import launch_here

RATINGS = generate_ratings(3000, users=30, items=20).drop(columns="timestamp")
RATINGS = RATINGS.assign(age=RATINGS.userId % 9, row=RATINGS.index)


def gated(folder, **sections):
    defaults = {
        "label": {"column": "rating", "binarize": 3.5},
        "train": {"epochs": 3, "batch_size": 128},
        "mlflow": {"gate": {"metric": "auroc"}},
    }
    return ratings_config(folder, folder / "ratings.csv", **defaults | sections)


def rows_in(parts, part):
    return {row for row in parts if parts[row] == part}


def auroc_of(model, rows):
    return roc_auc_score(rows.rating >= 3.5, model.predict(rows))


@pytest.fixture(scope="module")
def first_night(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("champion")
    RATINGS.to_csv(folder / "ratings.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        result = Pipeline(gated(folder)).run()
    assert result.promoted
    context = context_of(gated(folder))
    return SimpleNamespace(
        folder=folder,
        model=mlflow.pyfunc.load_model(result.model_uri),
        trained_rows=rows_in(parts_by_row(gated(folder)), "train"),
        prepared=context.result_of(PrepareManifest),
    )


@pytest.fixture
def copied(first_night, tmp_path):
    """Gives the settings, with other sections, of a copy of the workspace. It reads the original's source."""
    workspace = shutil.copytree(first_night.folder / "work", tmp_path / "work")
    return partial(gated, first_night.folder, workspace=str(workspace))


@pytest.mark.slow
@pytest.mark.parametrize("edit", [{"seed": 1}, {"key": "row"}], ids=["the seed", "the key"])
def test_after_an_edit_of_the_split_only_rows_that_neither_trained_on_are_compared(first_night, copied, edit):
    settings = copied(split=edit | {"fractions": [0.4, 0.1, 0.5]})
    test = rows_in(parts_by_row(settings), "test")
    context = context_of(settings)
    prepared = first_night.prepared.model_copy(update={"rows": {"test": len(test)}})

    paired = compare_with_itself(context, prepared, find_model(context, "champion"))

    new_to_both = RATINGS.iloc[sorted(test - first_night.trained_rows)]
    assert len(new_to_both) < len(test) / 2
    assert paired.methods["champion"]["auroc"] == pytest.approx(auroc_of(first_night.model, new_to_both), abs=2e-4)
    low, high = paired.intervals["model"]["auroc"]
    assert high - low > 0.01
    assert paired.differences["champion"]["auroc"] == pytest.approx((0, 0), abs=1e-9)


@pytest.mark.slow
def test_a_champion_that_trained_on_every_test_row_is_not_compared(first_night, copied):
    context = context_of(copied())
    champion = find_model(context, "champion")
    on_all = champion.lineage.split.model_copy(update={"trains_on_all": True})
    champion = replace(champion, lineage=champion.lineage.model_copy(update={"split": on_all}))

    assert compare_with_itself(context, first_night.prepared, champion) is None


@pytest.mark.slow
@pytest.mark.parametrize(("gate", "promoted", "reason"), [(True, False, "it has no metrics"), (False, True, "no gate")])
def test_a_version_with_no_metrics_replaces_the_champion_only_without_a_gate(copied, gate, promoted, reason):
    context = context_of(copied(mlflow={"gate": gate}))
    unmeasured = EvaluateManifest(settings="", inputs="", split=None, methods={})

    verdict = decide_promotion(context, context.result_of(TrainManifest), unmeasured, "2")

    assert verdict.promoted == promoted
    assert reason in verdict.reason


WARM_START = {"split": {"seed": 1}, "train": {"init_from": "champion"}}


@pytest.mark.slow
def test_a_warm_start_holds_out_no_row_that_its_parent_trained_on(first_night, copied):
    settings = copied(**WARM_START)
    parts = parts_by_row(settings)

    prepared = prepare(context_of(settings))

    assert prepared.parent.version == "1"
    for name in ("validation", "test"):
        assert prepared.rows[name] == len(rows_in(parts, name) - first_night.trained_rows) > 0


@pytest.mark.slow
def test_if_the_champions_rows_are_gone_training_starts_cold_and_the_gate_keeps_it(copied, capsys):
    context = context_of(copied(**WARM_START))
    trained, evaluated = context.last_manifest(TrainManifest), context.last_manifest(EvaluateManifest)
    table = context.last_manifest(IngestManifest).sources["train"].table
    vacuumed = list(Path(context.path(table.location)).rglob("*.parquet"))
    ingest(context, force=True)
    for file in vacuumed:
        file.unlink()

    prepared = prepare(context)
    verdict = decide_promotion(context, trained, evaluated, "2")

    assert prepared.parent is None
    assert "Training starts cold, since it is not known which rows version 1 trained on" in capsys.readouterr().err
    assert prepare(context).id == prepared.id
    assert not verdict.promoted
    assert "it is not known which rows version 1 trained on" in verdict.reason


@pytest.fixture(scope="module")
def shuffled_night(first_night, tmp_path_factory):
    """With the default gate, another network with one more feature trains on shuffled labels."""
    folder = shutil.copytree(first_night.folder, tmp_path_factory.mktemp("shuffled"), dirs_exist_ok=True)
    rows = RATINGS.assign(rating=RATINGS.rating.sample(frac=1, random_state=0).to_numpy())
    rows.to_csv(folder / "ratings.csv", index=False)
    features = {"categorical": ["userId", "movieId"], "numeric": ["age"]}
    settings = gated(folder, features=features, model={"type": "dcn"}, train={"max_steps": 5}, mlflow={})
    pipeline = Pipeline(settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        result = pipeline.run()
    model = mlflow.pyfunc.load_model(result.model_uri)
    return SimpleNamespace(settings=settings, pipeline=pipeline, result=result, model=model, rows=rows)


@pytest.mark.slow
def test_a_night_of_shuffled_labels_does_not_replace_a_champion_that_fails_on_it_too(shuffled_night):
    result, context = shuffled_night.result, context_of(shuffled_night.settings)

    challenger, champion = map(float, re.findall(r" is (\d+\.\d+)", result.reason))

    assert challenger < champion
    assert not result.promoted
    assert result.reason.startswith("it is not clearly better than chance")
    assert [find_model(context, version).lineage.could_be_luck for version in "12"] == [False, True]


@pytest.mark.slow
def test_each_model_is_measured_with_its_own_features(first_night, shuffled_night):
    rows = shuffled_night.rows.iloc[sorted(rows_in(parts_by_row(shuffled_night.settings), "test"))]
    models = [shuffled_night.model, first_night.model]

    figures = list(map(float, re.findall(r" is (\d+\.\d+)", shuffled_night.result.reason)))

    assert figures == pytest.approx([log_loss(rows.rating >= 3.5, model.predict(rows)) for model in models], abs=2e-4)


@pytest.mark.slow
def test_promoted_follows_the_alias(shuffled_night):
    pipeline = shuffled_night.pipeline

    pipeline.promote(2)
    by_hand = pipeline.register()
    pipeline.promote(1)

    assert (by_hand.promoted, by_hand.reason) == (True, "the alias champion has since been moved to version 2")
    assert not pipeline.register().promoted


@pytest.mark.slow
def test_a_version_that_lost_the_alias_is_no_longer_reported_as_promoted(copied):
    context = context_of(copied())
    context.tracking.client.delete_registered_model_alias("movies", "champion")

    result = Pipeline(copied()).register()

    assert (result.promoted, result.reason) == (False, "the alias champion has since been removed")


@pytest.mark.slow
def test_a_ranker_is_measured_without_a_baseline_that_fails_in_a_worker(copied, monkeypatch):
    context = context_of(copied())
    before = context.result_of(EvaluateManifest)
    monkeypatch.setattr("rec_spark.recommenders.evaluation.scores._linear_model", lambda *_, **__: "no model")

    evaluated = evaluate(context, force=True)

    assert list(evaluated.omitted) == ["the baseline linear"]
    assert "has no attribute 'outputs'" in evaluated.omitted["the baseline linear"]
    assert evaluated.methods["model"] == pytest.approx(before.methods["model"])
    assert (len(evaluated.slices), len(evaluated.charts)) == (len(before.slices), 2)


@pytest.mark.slow
@pytest.mark.parametrize("verbose", [False, True])
def test_raw_rows_are_printed_only_on_request(copied, capsys, verbose):
    Pipeline(copied(), verbose=verbose).evaluate(force=True)

    assert bool(re.search(r"userId +movieId +expected +predicted", capsys.readouterr().err)) == verbose


def test_a_tag_that_is_cut_ends_in_no_space():
    assert tag_value("x" * 249 + " and more") == "x" * 249


@pytest.mark.parametrize(
    ("days", "split", "held_out_days"),
    [(84, {}, [14, 7]), (20, {}, None), (84, {"split": {"validation": "7d", "test": "0d"}}, None)],
    ids=["long", "short", "set"],
)
def test_two_stages_hold_out_a_test_horizon_where_the_events_allow(spark, tmp_path, days, split, held_out_days):
    events = generate_shop(300, users=10, items=16, days=days).purchases
    settings = {
        "name": "shop",
        "workspace": str(tmp_path),
        "data": {"time": "timestamp"},
        "features": {"categorical": ["itemId"]},
        "model": {"type": "dcn"},
        "candidates": {"query": "userId", "item": "itemId", "horizon": "7d", "from": ["trending"]},
    }
    context = context_of(settings | split, events)

    cutoffs = family_of(context).initial_split(ingest(context)).cutoffs

    assert (cutoffs and [(events.timestamp.max() - cutoff / 1e6) / 86_400 for cutoff in cutoffs]) == held_out_days


@pytest.mark.slow
def test_forecasters_are_compared_on_the_steps_after_the_champions_training(spark, tmp_path, in_process):
    roles = {"id": "store", "time": "day", "target": "sales", "frequency": "D", "horizon": 4}
    settings = {
        "name": "demand",
        "workspace": str(tmp_path),
        "series": roles | {"validation": 4, "test": 0},
        "model": {"type": "nhits", "width": 8},
        "train": {"max_steps": 2, "refit": False},
        "mlflow": {"gate": False},
    }
    rows = generate_demand(stores=3, days=60, ahead=0).astype({"day": "datetime64[us]"})

    def first(days):
        return rows[rows.day < rows.day.min() + pd.Timedelta(days=days)]

    # The champion trains on the first 56 days.
    forecaster = mlflow.pyfunc.load_model(Pipeline(settings, source=rows).run().model_uri)
    contexts = [context_of(settings, first(days)) for days in (58, 50)]
    prepared, champion = contexts[0].result_of(PrepareManifest), find_model(contexts[0], "champion")

    partly_seen, wholly_seen = (compare_with_itself(each, prepared, champion, "validation") for each in contexts)

    two_days = forecaster.predict(first(56)).merge(first(58), on=["store", "day"])
    assert partly_seen.methods["model"]["mae"] == pytest.approx((two_days.forecast - two_days.sales).abs().mean(), 1e-4)
    assert partly_seen.differences["champion"]["mae"] == pytest.approx((0, 0), abs=1e-9)
    assert wholly_seen is None
