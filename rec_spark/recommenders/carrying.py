"""`serving.carry`: storing beside a model the very tables that `score` and `recommend` would join."""

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.inference_inputs import current_side_tables
from rec_spark.lake.keyed_tables import write_keyed_store
from rec_spark.recommenders.inference import Present
from rec_spark.recommenders.recommend import Retrieval
from rec_spark.recommenders.stored_model import features_of, required_of_events
from rec_spark.serving.runtime import Runtime
from rec_spark.workspace.context import Context


def with_carried(context: Context, config: RecommenderConfig, bundle: Bundle, folder: str) -> Bundle:
    bundle = bundle.model_copy(update={"carried": None, "proposals": None})
    tables = current_side_tables(context, required_of_events(bundle)) if "joins" in config.serving.carry else []
    for table in tables:
        table.require_unique_keys()
    has_past = "past" in config.serving.carry
    if bundle.items:
        retrieval = Retrieval(context, config, bundle, Runtime())
        bundle = retrieval.with_current_items(folder)
        if has_past:
            contract = features_of(bundle).contract
            with_seen = not config.data.repeats or bool(contract and contract.needs_seen)
            tables.append(retrieval.profiles(with_seen=with_seen))
    elif has_past and (candidates := features_of(bundle).candidates):
        now = Present(context, config, bundle).two_stages(folder, with_seen=not candidates.repeats)
        bundle = bundle.model_copy(update={"proposals": now.stage.proposals, "retrievers": now.stage.retrievers})
        tables += now.known_tables
    elif has_past:
        tables += Present(context, config, bundle).known_tables()
    if not tables:
        return bundle
    with context.scratch() as scratch:
        write_keyed_store(tables, f"{folder}/tables", scratch=scratch)
    return bundle.model_copy(update={"carried": f"{folder}/tables"})
