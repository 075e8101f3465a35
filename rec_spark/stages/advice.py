"""What to try when a model does not beat a baseline. It names nothing that the config has or would refuse."""

from rec_spark.config import Config
from rec_spark.config.model import AUTO, TwoTowerOptions
from rec_spark.config.recommender import RecommenderConfig


def advice(config: Config, method: str) -> str:
    if not isinstance(config, RecommenderConfig):
        steps = {"check the data and the split": True, "add rows": True}
    elif config.portfolio and not config.candidates:
        steps = {"check the data and the split": True, "add features": True, "add rows": True}
    else:
        steps = _two_stage_steps(config, method) if config.candidates else _steps(config, method)
    steps = {"set `model.type: auto`, which tries the simple models too": _could_be_auto(config, method)} | steps
    return f"You could {''.join(f'{step}, ' for step, applies in steps.items() if applies)}or run `rec-spark tune`."


def _could_be_auto(config: Config, method: str) -> bool:
    return isinstance(config, RecommenderConfig) and method != "baseline" and config.model.type != AUTO


def _steps(config: RecommenderConfig, method: str) -> dict[str, bool]:
    """Return each step that can help against a baseline, and whether it applies to this config."""
    model = config.model
    is_two_tower = isinstance(model, TwoTowerOptions)
    history = {"add features.history to the query": is_two_tower and not config.features.history}
    capacity = {
        "raise train.max_steps" if config.train.max_steps else "raise train.epochs": True,
        "raise model.dim": True,
        "lower model.dropout": model.dropout > 0,
        "lower model.l2": isinstance(model, TwoTowerOptions) and model.l2 > 0,
    }
    if method == "baseline":
        checks = "check the label and the split" if config.task.has_label else "check the split"
        return {checks: True, "add features": not model.IS_SEQUENTIAL, "add rows": True}
    if method == "linear":
        return {
            "lower train.embedding_learning_rate": True,
            "raise a feature's min_count": bool(config.features.categorical),
            "shorten model.layers": len(model.layers) > 1,
        }
    if method == "trending":
        side_features = {"give the query features from a side table": is_two_tower and not config.data.joins}
        return {"leave model.recency at auto": config.recency != "auto"} | history | side_features | capacity
    return history | capacity


def _two_stage_steps(config: RecommenderConfig, method: str) -> dict[str, bool]:
    candidates = config.candidates
    assert candidates is not None
    types = {source.type for source in candidates.sources}
    counted = [set(count.by) for count in config.features.counts]
    keys = ([candidates.query], [candidates.item], [candidates.query, candidates.item])
    return {
        "add `repeats` to candidates.from": method == "buy_it_again" and "repeats" not in types,
        "add `trending` to candidates.from": method in ("baseline", "trending") and "trending" not in types,
        "add `als` to candidates.from": method == "als" and "als" not in types,
        **{f"add features.counts by {' and '.join(key)}": set(key) not in counted for key in keys},
        "raise candidates.cutoffs": True,
    }
