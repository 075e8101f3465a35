"""Sequence models and DIN, against an averaged history, plain PyTorch and each other's paths."""

import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from rec_spark import Pipeline, RecSparkError
from rec_spark.bundle.tiles import whole_weights
from rec_spark.config.load import parse_config
from rec_spark.models.plain import PlainModel
from rec_spark.tasks.losses import full_softmax, uniformly_sampled_softmax
from rec_spark.tasks.task import LABEL
from rec_spark.testing.jobs import make_job, train_here
from rec_spark.testing.rows import HISTORY_IDS, HISTORY_LENGTHS, ITEM_IDS, WITH_HISTORY, ordered_events, random_rows
from rec_spark.testing.sequence_contract import share_of_next_items_found
from rec_spark.training.job import JOB, Job, Outcome
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import TrainManifest
from tests.commands import run
from tests.plain import cross_entropy_sum, joined, training_steps
from tests.ranks import torchrun

QUICKLY = {"features": WITH_HISTORY, "learning_rate": 0.01, "patience": None, "reader": "arrow"}
MODELS = {
    "sasrec": {"type": "sasrec", "candidate": ["item"], "dim": 8, "dropout": 0},
    "hstu": {"type": "hstu", "candidate": ["item"], "dim": 8, "dropout": 0, "temperature": 0.5},
    "din": {"type": "din", "dim": 8, "layers": [16]},
}


def test_an_averaged_history_cannot_learn_what_only_the_order_tells(tmp_path):
    towers = {"type": "two_tower", "loss": "softmax", "layers": [64, 32], "query": ["history"], "candidate": ["item"]}
    job = make_job(tmp_path, sizes=[3000], model=towers, make_rows=ordered_events, epochs=10, **QUICKLY)

    weights = whole_weights(tmp_path / train_here(tmp_path).weights)

    # It can find the two ends of a run of items, but not which of them is the front.
    assert 0.1 < share_of_next_items_found(PlainModel(job.model, WITH_HISTORY, weights).eval()) < 0.6


def rows_where_one_earlier_item_matters(features, row_count, *, seed=0):
    """The label says whether the row's item is among 12 earlier ones."""
    generator = np.random.default_rng([seed, 1])
    shuffled = generator.permuted(np.tile(np.arange(2, 32, dtype=np.int32), (row_count, 1)), axis=1)
    labels = generator.integers(2, size=row_count)
    places = generator.integers(12, size=row_count) + 12 * (1 - labels)
    return random_rows(features, row_count, seed=seed) | {
        HISTORY_IDS: shuffled[:, :12].ravel(),
        HISTORY_LENGTHS: np.full(row_count, 12, np.int32),
        ITEM_IDS: shuffled[np.arange(row_count), places],
        LABEL: labels.astype(np.float32),
    }


def test_din_finds_the_one_earlier_item_that_matters_and_an_average_does_not(tmp_path):
    aurocs = {}
    for kind in ("din", "dlrm"):
        settings = {"make_rows": rows_where_one_earlier_item_matters, "epochs": 6, "validation": 1000}
        make_job(tmp_path / kind, sizes=[4000], model={"type": kind, "dim": 8, "layers": [32]}, **settings, **QUICKLY)
        aurocs[kind] = train_here(tmp_path / kind).metrics["auroc"]

    assert aurocs["din"] > 0.97
    assert aurocs["dlrm"] < 0.9


def test_the_sampled_softmax_of_every_item_is_the_full_one():
    generator = torch.Generator().manual_seed(0)
    queries, items = torch.randn(600, 4, generator=generator), torch.randn(9, 4, generator=generator)
    targets = torch.arange(600) % 9
    expected = -(queries @ items.T).log_softmax(dim=1)[torch.arange(600), targets].sum()

    torch.testing.assert_close(full_softmax(queries, items, targets), expected)
    for copies in (1, 3):
        negatives = torch.arange(9).repeat(copies)
        torch.testing.assert_close(
            uniformly_sampled_softmax(queries, items, targets, negatives, catalogue_size=9), expected
        )


def next_item_sum(plain, rows):
    """Each window's cross-entropy at every position, one prefix of its history at a time."""
    network, table = plain.network, plain.bags[plain.network.item].weight
    items = network.candidate_vectors({network.item: table}, None)
    total = 0
    histories = np.split(rows[HISTORY_IDS], np.cumsum(rows[HISTORY_LENGTHS])[:-1])
    for history, last in zip(histories, rows[ITEM_IDS], strict=False):
        for length, target in enumerate([*history[1:], last], 1):
            prefix = {
                network.history: table[history[:length].tolist()][None],
                network.mask: torch.ones(1, length, dtype=bool),
            }
            total = total - (network.query_vectors(prefix, None) @ items.T).log_softmax(dim=1)[0, target]
    return total


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequences")
    rates = {"learning_rate": 0.02, "embedding_learning_rate": 0.02, "optimizer": "sgd", "embedding_optimizer": "sgd"}
    for kind, model in MODELS.items():
        for sharding in ("table_wise", "column_wise"):
            rows = {"make_rows": random_rows if kind == "din" else ordered_events, "sizes": [9, 24], "validation": 3}
            settings = {"batch_size": 8, "epochs": 1, "id_dropout": 0, "sharding": sharding}
            make_job(folder / f"fit-{kind}-{sharding}", features=WITH_HISTORY, model=model, **rows, **rates, **settings)
    torchrun(2, "tests.sharded_ranks", *sorted(folder.iterdir()))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["table_wise", "column_wise"])
@pytest.mark.parametrize("kind", MODELS)
def test_two_ranks_end_with_the_weights_of_plain_pytorch(two_ranks, kind, sharding):
    folder = two_ranks / f"fit-{kind}-{sharding}"
    job = Job.read(str(folder / JOB))
    plain = PlainModel(job.model, WITH_HISTORY, whole_weights(folder / "initial"))
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.02)
    summed_loss = cross_entropy_sum if kind == "din" else next_item_sum

    for batches in training_steps(job, WITH_HISTORY, ranks=2):
        optimizer.zero_grad()
        (sum(summed_loss(plain, rows) for rows in batches) / len(joined(batches)[LABEL])).backward()
        optimizer.step()

    trained = whole_weights(folder / Outcome.read(str(folder / "outcome.json")).weights)
    torch.testing.assert_close(trained, dict(plain.weights()), atol=1e-4, rtol=1e-3)


def walks(users=300, length=12):
    """Each user goes round 40 items in one direction. Two events share each second, and `step` orders them."""
    generator = np.random.default_rng(0)
    starts, directions = generator.integers(40, size=users), generator.choice([-1, 1], users)
    user, step = np.divmod(np.arange(users * length), length)
    item = (starts[user] + directions[user] * step) % 40
    columns = {"user": user, "item": item, "brand": item % 5, "timestamp": 1_700_000_000 + step // 2, "step": step}
    return pd.DataFrame(columns)


def next_item_config(folder, kind, **sections):
    return {
        "name": "next",
        "mlflow": {"gate": False},
        "workspace": str(folder),
        "data": {"source": str(folder / "walks.csv"), "order": "step"},
        "split": {"method": "last_n", "validation": 1, "test": 0},
        "features": {"categorical": ["item"], "history": {"column": "item", "by": "user", "length": 8}},
        "model": {"type": kind, "dim": 32},
        "train": {"epochs": 12, "reader": "arrow"},
        "evaluate": {"als": False},
    } | sections


@pytest.mark.slow
def test_the_pyfunc_recommend_and_validation_give_the_same_lists(spark, in_process, tmp_path):
    rows = walks()
    rows.sample(frac=1, random_state=0).to_csv(tmp_path / "walks.csv", index=False)
    pipeline = Pipeline(next_item_config(tmp_path, "sasrec"))

    result = pipeline.run()

    model = mlflow.pyfunc.load_model(result.model_uri)
    histories = rows.groupby("user").item.agg(list).tolist()
    recommended = pipeline.recommend(top=5).toPandas().astype({"user": int}).sort_values(["user", "rank"])
    assert (
        model.predict({"history": histories}, params={"top": 5}) == recommended.groupby("user").item.agg(list).tolist()
    )

    lists = model.predict({"history": [history[:-1] for history in histories]}, params={"top": 10})
    ranks = [
        items.index(str(history[-1]))
        for items, history in zip(lists, histories, strict=True)
        if str(history[-1]) in items
    ]
    ndcg = np.sum(1 / np.log2(np.add(ranks, 2))) / len(histories)
    validated = Context(pipeline.config).result_of(TrainManifest).best.outcome.metrics
    assert ndcg > 0.97
    assert (validated["ndcg_at_10"], result.metrics["ndcg_at_10"]) == pytest.approx((ndcg, ndcg))
    # Of the two items that follow a user's last one, the user has seen one.
    assert result.metrics["after_last_item_ndcg_at_10"] == 1
    # A new process has no Spark session yet when it opens the model.
    (tmp_path / "conf.yaml").write_text(yaml.safe_dump(next_item_config(tmp_path, "sasrec")))
    run(sys.executable, "-m", "rec_spark", "recommend", "conf.yaml", "--top", "5", "--output", "a.csv", cwd=tmp_path)
    assert len(pd.read_csv(tmp_path / "a.csv")) == len(recommended)


@pytest.mark.slow
def test_hstu_with_attributes_times_a_condition_and_a_trend_is_refit_continued_and_gated(spark, in_process, tmp_path):
    rows = walks(users=60).assign(
        timestamp=lambda rows: rows.timestamp + 3 * rows.user, kind=["buy"] * 11 * 60 + ["view"] * 60
    )
    history = {
        "column": "item",
        "by": "user",
        "length": 8,
        "attributes": "brand",
        "times": True,
        "where": "kind = 'buy'",
    }
    settings = next_item_config(
        tmp_path,
        "hstu",
        split={"method": "time"},
        features={"categorical": ["item", "brand"], "history": history},
        train={"epochs": 2, "reader": "arrow", "refit": True, "init_from": "champion"},
        mlflow={"gate": {"metric": "ndcg_at_10"}},
    )
    pipeline = Pipeline(settings)
    rows[rows.user < 30].to_csv(tmp_path / "walks.csv", index=False)
    pipeline.run()
    pipeline.promote(1)
    rows.to_csv(tmp_path / "walks.csv", index=False)

    result = pipeline.run()

    uri, bought = result.model_uri, rows[rows.kind == "buy"].groupby("user")
    request = {
        name: bought[column].agg(list).tolist()
        for name, column in [("history", "item"), ("history_brand", "brand"), ("history_time", "timestamp")]
    }
    served = mlflow.pyfunc.load_model(uri).predict(request, params={"top": 3})
    recommended = pipeline.recommend(top=3, model=uri).toPandas().astype({"user": int})
    assert served == recommended.sort_values(["user", "rank"]).groupby("user").item.agg(list).tolist()[: len(served)]
    approximate = pipeline.recommend(top=3, model=uri, index="faiss").toPandas().astype({"user": int})
    assert len(approximate.merge(recommended, on=["user", "item"])) >= 0.95 * len(recommended)
    assert "that of version 1" in result.reason
    assert pipeline.vectors("query", model=uri).count() == 60


@pytest.mark.slow
def test_din_scores_a_row_with_the_history_that_has_its_own_item(spark, in_process, tmp_path):
    generator = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"user": np.arange(3000) // 10, "item": generator.integers(12, size=3000), "timestamp": np.arange(3000) + 10**9}
    ).assign(step=0)
    rows["again"] = rows.duplicated(["user", "item"]).astype(int)
    # A history has only positive rows, so each user's first sight of an item counts as one too.
    rows["click"] = (rows.again == 1) | (rows.index % 10 < 4)
    rows.to_csv(tmp_path / "walks.csv", index=False)
    settings = next_item_config(tmp_path, "din", label={"column": "click"}, train={"epochs": 2, "reader": "arrow"})
    pipeline = Pipeline(settings)
    model = mlflow.pyfunc.load_model(pipeline.run().model_uri)
    history = rows.item[rows.click & (rows.user == 7)].tolist()

    scored = pipeline.score(pd.DataFrame({"user": [7], "item": [history[-1]]})).score[0]

    assert scored == pytest.approx(model.predict({"item": [history[-1]], "history": [history]})[0])
    without_it = [item for item in history if item != history[-1]]
    assert scored != pytest.approx(model.predict({"item": [history[-1]], "history": [without_it]})[0])


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"features": {"categorical": ["item"]}}, r"sasrec needs features\.history"),
        ({"label": {"weight": "w"}}, r"sasrec takes no label\.weight"),
        ({"model": {"type": "sasrec", "heads": 3}}, "does not divide dim"),
    ],
)
def test_a_config_that_a_sequence_model_cannot_follow_is_refused(tmp_path, sections, message):
    with pytest.raises(RecSparkError, match=message):
        parse_config(next_item_config(tmp_path, "sasrec", **sections))
