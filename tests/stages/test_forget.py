"""`forget`, on one small shop. Each fixture takes the next step, and notes what the tests then check."""

import gzip
from contextlib import redirect_stderr
from io import StringIO
from types import SimpleNamespace

import mlflow
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from rec_spark import Pipeline, RecSparkError
from rec_spark.bundle.tiles import whole_weights
from rec_spark.cli import main
from rec_spark.datasets.forgotten import forgotten_in
from rec_spark.features.encoder import Encoder
from rec_spark.features.vocabulary import UNKNOWN_INDEX
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.scorer import Scorer
from rec_spark.stages import prepare, refresh, versions
from rec_spark.workspace.context import Context
from rec_spark.workspace.locking import exclusive
from rec_spark.workspace.manifests import IngestManifest
from rec_spark.workspace.model_copies import find_model
from tests.ranks import launch_here
from tests.shop import write_shop

pytestmark = pytest.mark.slow
# It sorts before every other id, so it is the minimum in Parquet's and Delta's statistics.
PERSON, ITEM = "0-person-7f3a9c", 8
REQUEST = pd.DataFrame({"USERID": [PERSON], "itemId": [f"{ITEM}.0"]})
# The person shares a taste with u1, and has one of their own.
OWN_TASTE, SHARED_TASTE = [7.0, 7.0], [1.0, 2.0]


def files_that_hold(folder, text):
    def content(path):
        if path.suffix == ".parquet":
            return path.read_bytes() + str(pq.read_table(path, partitioning=None).to_pydict()).encode()
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()

    return [
        str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and text.encode() in content(path)
    ]


def reports_in(workspace):
    return [path for path in workspace.rglob("report.html") if path.parent.name != "templates"]


def served(context, version="champion"):
    """What a version answers, and what its files hold for the person and the item."""
    model = find_model(context, version)
    with context.tracking.as_default():
        pyfunc = mlflow.pyfunc.load_model(f"models:/shop/{model.version}")
    users = ["u1", "u2", PERSON, "nobody"]
    bundle = model.bundle(context)
    encoder, weights = Encoder(bundle.features), whole_weights(bundle.weights)
    row = {"userId": PERSON, "budget": 5, "referrer": PERSON, "itemId": ITEM, "brand": "brand0", "taste": OWN_TASTE}
    encoded = encoder.encode({name: pa.array([value]) for name, value in row.items()})
    indices = {feature.name: encoded[f"ids{position}"][0] for position, feature in enumerate(encoder.features.ids)}
    (tastes,) = encoder.vector_stores.values()
    return SimpleNamespace(
        version=model.version,
        scores=dict(zip(users, pyfunc.predict({"userId": users, "itemId": ["5"] * 4}), strict=True)),
        items=set(pyfunc.predict({"userId": ["u1"]}, params={"top": 100})[0]),
        indices=indices,
        tables={table.feature: weights.get(name) for name, table in Scorer(bundle, Runtime()).network.tables.items()},
        has_shared_taste=tastes.indices(pa.array([SHARED_TASTE]))[0] != UNKNOWN_INDEX,
    )


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def shop(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forget")
    (purchases, users, items), settings = write_shop(folder, rows=600, users=20, items=16)
    names = pd.Series([PERSON, *(f"u{user}" for user in range(1, 20))])
    # The person has referred u19, and each other user the one before.
    purchases = purchases.assign(
        userId=purchases.userId.map(names), referrer=purchases.userId.map(lambda user: names[(user + 1) % 20])
    )
    purchases.to_csv(folder / "purchases.csv", index=False)
    with (folder / "purchases.csv").open("a") as file:
        file.write(f"{PERSON},5,yesterday,u1\n{PERSON},5,1700000000,u1,extra\nu1,5,yesterday,u2\n")
    tastes = [OWN_TASTE, *[SHARED_TASTE] * 19]
    users.assign(userId=names, budget=5, taste=tastes).to_parquet(folder / "users.parquet")
    spark.createDataFrame(items[["itemId", "brand"]]).write.format("delta").save(str(folder / "items"))
    for join, source in zip(settings["data"]["joins"], ("users.parquet", "items"), strict=True):
        join["source"] = str(folder / source)
    settings["data"] |= {"repeats": True, "max_rejected": 0.01}
    settings |= {
        "features": {
            "categorical": ["userId", "itemId", {"column": "referrer", "hash_buckets": 5000}],
            "crosses": [["userId", "budget"], {"columns": ["itemId", "brand"], "hash_buckets": 5000}],
            "vector": ["taste"],
        },
        "model": {
            "type": "two_tower",
            "query": ["userId", "userId_x_budget", "referrer", "taste"],
            "candidate": ["itemId", "itemId_x_brand"],
            "dim": 8,
        },
        "train": {"max_steps": 3, "refit": False, "export": "int8"},
        "evaluate": {"als": False, "by": "userId"},
        "mlflow": {"gate": False},
    }
    (folder / "conf.yaml").write_text(yaml.safe_dump(settings))
    pipeline = Pipeline(settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        pipeline.run()
    context = Context(pipeline.config)
    return SimpleNamespace(
        pipeline=pipeline,
        context=context,
        conf=str(folder / "conf.yaml"),
        work=folder / "work",
        purchases=purchases,
        served=served(context),
        files=files_that_hold(folder / "work", PERSON),
        reports=reports_in(folder / "work"),
    )


@pytest.fixture(scope="module")
def unconfirmed(shop):
    targets = []
    with pytest.raises(RecSparkError, match="add --yes"):
        shop.pipeline.forget(REQUEST[["USERID"]], purge=True, confirm=lambda listed: bool(targets.extend(listed)))
    return SimpleNamespace(targets=targets, files=files_that_hold(shop.work, PERSON), record=forgotten_in(shop.context))


@pytest.fixture(scope="module")
def forgotten(shop, unconfirmed):
    with redirect_stderr(StringIO()) as output:
        shop.pipeline.forget(REQUEST)
    ingested = shop.context.last_manifest(IngestManifest)
    return SimpleNamespace(
        output=output.getvalue(),
        served=served(shop.context),
        raw=shop.context.resolved(ingested.sources["train"].table).read(shop.context.spark).toPandas(),
        rejects=shop.context.resolved(ingested.rejects).read(shop.context.spark).count(),
        reports=[*reports_in(shop.work), *shop.work.glob("shop/evaluate.json")],
    )


@pytest.fixture(scope="module")
def rolled_back(shop, forgotten):
    assert main(["promote", shop.conf, "--version", "1"]) == 0
    config = shop.pipeline.config
    warm = Context(config.model_copy(update={"train": config.train.model_copy(update={"init_from": "1"})}))
    parent = prepare._warm_start_model(warm, warm.last_manifest(IngestManifest))
    return SimpleNamespace(
        served=served(shop.context),
        parent_index=Encoder(parent.bundle(warm).features).indices_of("userId", pa.array([PERSON]))[0],
        parent_table=whole_weights(parent.bundle(warm).weights)["table0"],
    )


@pytest.fixture(scope="module")
def purged(shop, rolled_back):
    """A purge after a run that was killed before it registered its model, and after a purge that MLflow ignored."""
    context, first = shop.context, find_model(shop.context, "1")
    bundle = first.bundle(context)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, "_create_model_version", interrupt)
        run_id, interface = (
            versions.run_for(context, "refresh", first),
            versions.family_of(context).interface_of(bundle),
        )
        with pytest.raises(KeyboardInterrupt):
            versions.add_version(context, bundle, interface, lineage=first.lineage, settings={}, run_id=run_id, tags={})
        # Databricks's stores inherit this empty method.
        patch.delattr(LocalArtifactRepository, "delete_artifacts")
        with pytest.raises(RecSparkError) as refusal:
            shop.pipeline.forget(REQUEST[["itemId"]], purge=True)
    ids = shop.work.parent / "ids.csv"
    REQUEST[["itemId"]].to_csv(ids, index=False)
    assert main(["forget", shop.conf, "--input", str(ids), "--purge", "--yes"]) == 0
    return SimpleNamespace(
        refusal=str(refusal.value),
        files=files_that_hold(shop.work, PERSON),
        served=served(context),
        versions=sorted(str(version.version) for version in context.tracking.versions()),
    )


def test_a_purge_that_is_not_confirmed_names_its_targets_and_changes_nothing(shop, unconfirmed):
    assert any("version 1 of shop" in target for target in unconfirmed.targets)
    assert set(shop.files) <= set(unconfirmed.files)
    assert unconfirmed.record is None


def test_the_person_then_scores_as_a_stranger_and_nobody_elses_score_changes(shop, forgotten):
    before = shop.served.scores

    assert before[PERSON] != before["nobody"]
    assert forgotten.served.scores == before | {PERSON: before["nobody"]}


def test_the_item_is_no_longer_recommended(shop, forgotten):
    assert {int(item) for item in shop.served.items - forgotten.served.items} == {ITEM}


@pytest.mark.parametrize("feature", ["userId", "itemId", "userId_x_budget"])
def test_the_id_leaves_the_vocabulary_and_its_embedding_is_zero(shop, forgotten, feature):
    assert shop.served.indices[feature] != forgotten.served.indices[feature] == UNKNOWN_INDEX
    assert not forgotten.served.tables[feature][shop.served.indices[feature]].any()


@pytest.mark.parametrize("feature", ["referrer", "itemId_x_brand"])
def test_the_ids_hash_bucket_is_reset_and_no_other(shop, forgotten, feature):
    bucket = shop.served.indices[feature]
    before, after = shop.served.tables[feature], forgotten.served.tables[feature]

    assert (before != after).any(dim=1).nonzero().flatten().tolist() == [bucket]
    assert not after[bucket].any()


def test_a_frozen_vector_goes_only_if_no_other_row_has_it(shop, forgotten):
    assert shop.served.indices["taste"] != forgotten.served.indices["taste"] == UNKNOWN_INDEX
    assert forgotten.served.has_shared_taste


def test_the_ids_rows_go_and_a_row_that_names_the_person_as_its_referrer_is_blanked(shop, forgotten):
    others = shop.purchases[(shop.purchases.userId != PERSON) & (shop.purchases.itemId != ITEM)]

    assert (len(forgotten.raw), forgotten.rejects) == (len(others), 1)
    assert forgotten.raw.referrer.isna().sum() == (others.referrer == PERSON).sum() > 0


def test_without_a_purge_the_reports_are_deleted_and_what_remains_is_listed(shop, forgotten):
    assert (len(shop.reports), forgotten.reports) == (2, [])
    assert "until you run this command with --purge:\n  the version(s) 1 of shop" in forgotten.output


def test_a_rollback_serves_the_old_version_without_the_ids(forgotten, rolled_back):
    assert rolled_back.served.version == "3"
    assert (rolled_back.served.scores, rolled_back.served.items) == (forgotten.served.scores, forgotten.served.items)


def test_a_warm_start_from_an_old_version_continues_without_the_ids(shop, rolled_back):
    assert rolled_back.parent_index == UNKNOWN_INDEX
    assert not rolled_back.parent_table[shop.served.indices["userId"]].any()


def test_a_purge_fails_and_names_the_files_that_mlflow_did_not_delete(purged):
    assert "MLflow still has" in purged.refusal
    assert "_artifacts/" in purged.refusal


def test_after_a_confirmed_purge_no_file_has_the_id_not_even_of_a_model_that_was_never_registered(shop, purged):
    assert len(shop.files) > 4
    assert purged.files == []


def test_a_purge_keeps_the_versions_without_the_ids(forgotten, purged):
    assert purged.versions == ["2", "3"]
    assert purged.served.scores == forgotten.served.scores


def test_a_later_ingest_does_not_bring_the_id_back_and_the_sources_stay_as_they_are(spark, shop, purged):
    shop.pipeline.ingest(force=True)

    assert files_that_hold(shop.work, PERSON) == []
    assert "purchases.csv" in files_that_hold(shop.work.parent, PERSON)
    assert spark.read.format("delta").load(str(shop.work.parent / "items")).count() == 16


def test_promote_is_refused_while_another_command_is_at_work(shop):
    with exclusive(shop.context.folder), pytest.raises(RecSparkError, match="Another run is at work"):
        shop.pipeline.promote(1)


def test_refresh_leaves_an_alias_that_was_moved_while_it_ran(shop, purged):
    tracking = shop.context.tracking

    class MovesTheAlias(type(versions.family_of(shop.context))):
        def with_carried(self, bundle, folder):
            tracking.client.set_registered_model_alias("shop", "champion", "2")
            return bundle

    with pytest.raises(RecSparkError, match="was moved from version 3 to 2"):
        refresh.refresh(shop.context, MovesTheAlias(shop.context, shop.context.config))

    assert tracking.version_with("champion") == "2"
