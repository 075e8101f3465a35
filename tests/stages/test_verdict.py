"""The gate's decisions and the advice after a loss, from figures alone."""

import pytest

from rec_spark.config.load import parse_config
from rec_spark.config.tracking import Gate, Mlflow
from rec_spark.metrics.definitions import maximized, minimized
from rec_spark.stages.advice import advice
from rec_spark.stages.verdict import first_verdict, later_verdict
from rec_spark.workspace.manifests import EvaluationResults

NDCG, LOG_LOSS = maximized("ndcg"), minimized("log_loss")


def results(metric, model, *, margin=0.01, could_be_luck=False, **others):
    """The model's and the other methods' values. Each difference has an interval of this margin."""
    return EvaluationResults(
        methods={name: {metric.name: value} for name, value in {"model": model, **others}.items()},
        differences={
            name: {metric.name: (model - value - margin, model - value + margin)} for name, value in others.items()
        },
        could_be_luck=could_be_luck,
    )


def against_champion(paired, metric=LOG_LOSS, *, evaluated=None, **options):
    return later_verdict(evaluated or paired, paired, metric, split_name="test", champion="version 1", **options)


@pytest.mark.parametrize(
    ("section", "gate"), [({}, Gate()), ({"gate": True}, Gate()), ({"gate": None}, Gate()), ({"gate": False}, None)]
)
def test_only_false_turns_the_gate_off_and_a_stored_config_says_the_same(section, gate):
    assert Mlflow(**section).gate == gate
    assert Mlflow(**Mlflow(**section).model_dump()).gate == gate


@pytest.mark.parametrize(
    ("metric", "model", "baseline", "promoted"),
    [
        (LOG_LOSS, 0.708, 0.701, True),
        (LOG_LOSS, 0.712, 0.701, False),
        (NDCG, 0.095, 0.1, True),
        (NDCG, 0.08, 0.1, False),
        (NDCG, 0.3, 0.1, True),
    ],
)
def test_a_first_version_is_promoted_unless_it_is_clearly_worse_than_the_baseline(metric, model, baseline, promoted):
    assert first_verdict(results(metric, model, baseline=baseline, could_be_luck=True), metric).promoted == promoted


def test_a_first_version_with_no_held_out_rows_is_promoted():
    assert first_verdict(EvaluationResults(methods={}), NDCG).promoted


def test_a_verdict_names_the_baseline_that_a_promoted_version_loses_to():
    evaluated = results(NDCG, 0.288, baseline=0.1, buy_it_again=0.343, float32=0.3)

    first = first_verdict(evaluated, NDCG)
    later = against_champion(results(NDCG, 0.288, champion=0.2), NDCG, evaluated=evaluated)

    loss = "; it loses to buy-it-again on ndcg, 0.2880 against 0.3430"
    assert first == (True, f"there is no champion{loss}")
    assert later.promoted
    assert later.reason.endswith(loss)


@pytest.mark.parametrize(("model", "promoted"), [(0.4, True), (0.505, True), (0.52, False)])
def test_a_later_version_is_promoted_unless_it_is_clearly_worse_than_the_champion(model, promoted):
    assert against_champion(results(LOG_LOSS, model, champion=0.5)).promoted == promoted


@pytest.mark.parametrize(
    ("model", "min_delta", "promoted"), [(0.505, 0, False), (0.495, 0, True), (0.45, 0.1, False), (0.55, -0.1, True)]
)
def test_min_delta_is_a_margin_on_the_figures_themselves(model, min_delta, promoted):
    assert against_champion(results(LOG_LOSS, model, champion=0.5), min_delta=min_delta).promoted == promoted


def test_a_metric_with_no_interval_is_compared_by_its_figures():
    paired = EvaluationResults(methods={"model": {"log_loss": 0.501}, "champion": {"log_loss": 0.5}})

    assert not against_champion(paired).promoted


def test_a_version_that_is_no_better_than_chance_replaces_only_a_champion_that_was_none():
    paired = results(LOG_LOSS, 0.693, champion=0.9, could_be_luck=True)

    assert not against_champion(paired).promoted
    assert against_champion(paired, champion_could_be_luck=True).promoted


def test_a_version_that_loses_to_the_baseline_replaces_a_champion_that_is_worse():
    assert against_champion(results(LOG_LOSS, 0.75, baseline=0.69, champion=1.2)).promoted


def test_a_guarded_metric_that_is_worse_keeps_the_champion():
    paired = EvaluationResults(
        methods={"model": {"log_loss": 0.4, "ndcg": 0.1}, "champion": {"log_loss": 0.5, "ndcg": 0.2}}
    )

    assert against_champion(paired).promoted
    assert against_champion(paired, guarded=[NDCG]).reason.startswith("its ndcg is worse, 0.1000 against 0.2000")


@pytest.mark.parametrize("paired", [None, EvaluationResults(methods={"model": {"log_loss": 0.1}, "champion": {}})])
def test_a_gate_that_cannot_compare_keeps_the_champion_and_says_why(paired):
    verdict = against_champion(paired, evaluated=results(LOG_LOSS, 0.1, baseline=0.7))

    assert not verdict.promoted
    assert "no test rows that neither it nor version 1 trained on, or too few for log_loss" in verdict.reason


RETRIEVER = {
    "name": "shop",
    "data": {"time": "timestamp", "repeats": True},
    "features": {"categorical": ["user", "item"]},
    "model": {"type": "two_tower", "query": ["user"], "candidate": ["item"]},
}
HISTORY = {"features.history": {"column": "item", "by": "user"}, "model.query": ["user", "history"]}
TWO_STAGES = RETRIEVER | {
    "model": {"type": "dcn"},
    "candidates": {"query": "user", "item": "item", "horizon": "7d", "from": ["trending"]},
}


@pytest.mark.parametrize(
    ("settings", "method", "step", "taken"),
    [
        (RETRIEVER, "buy_it_again", "features.history", HISTORY),
        (RETRIEVER, "als", "train.epochs", {"train.max_steps": 5}),
        (TWO_STAGES, "buy_it_again", "`repeats`", {"candidates.from": ["repeats"]}),
        (TWO_STAGES, "trending_alone", "counts by user and item", {"features.counts": [["item", "user"]]}),
    ],
)
def test_the_advice_leaves_out_what_the_config_has_already(settings, method, step, taken):
    assert step in advice(parse_config(settings), method)
    assert step not in advice(parse_config(settings, taken), method)
