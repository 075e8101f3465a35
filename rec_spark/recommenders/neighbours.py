"""`similar` for a two-stage model with no retriever: the items that its source `neighbours` pairs with each item."""

from pyspark.sql import DataFrame

from rec_spark.config.columns import RequiredColumn
from rec_spark.datasets.inference_inputs import inference_input, open_input, production_rows
from rec_spark.lake.columns import column, distinct_ids
from rec_spark.lake.inference import WorkerModel
from rec_spark.recommenders.first_stage import PROPOSER
from rec_spark.recommenders.inference import Present
from rec_spark.recommenders.rule_columns import store_item_columns
from rec_spark.recommenders.stored_model import candidates_of
from rec_spark.recommenders.top_k import top_k_frame
from rec_spark.serving.inputs import require_source_of_similarity
from rec_spark.serving.items import Catalogue
from rec_spark.serving.rules import IS_LISTED, Rules
from rec_spark.serving.runtime import Runtime


def similar_by_neighbours(
    present: Present,
    runtime: Runtime,
    *,
    top: int,
    items: "str | DataFrame | None",
    candidates: "str | DataFrame | None",
) -> DataFrame:
    context, fitted = present.context, candidates_of(present.bundle)
    require_source_of_similarity(fitted)
    item, required_columns = fitted.item, [RequiredColumn(fitted.item, "id", "The model")]
    if items is None:
        rows = production_rows(context, required_columns)
    else:
        rows = inference_input(context, open_input(context, items, required_columns), required_columns).typed()
    rows = distinct_ids(rows, item)
    stage, rules = present.two_stages(context.new_scratch(), with_seen=False).stage, None
    if candidates is not None:
        store = store_item_columns(context, present.bundle, item, [IS_LISTED], given=candidates)
        stage, rules = stage.model_copy(update={"carried": store}), Rules(only_listed=True)
    proposer, name = WorkerModel(PROPOSER, stage, runtime), f"similar_{item}"
    nearest = top_k_frame(
        rows,
        lambda columns: proposer().similar_items(columns[item], top, rules),
        Catalogue(column=name, id_type="string", parts=(), size=0),
        top=top,
        keep=[item],
    )
    return nearest.withColumn(name, column(name).try_cast(fitted.item_type))
