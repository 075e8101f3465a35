"""A sequence model: a retriever whose encoded rows are windows of each user's events."""

from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError
from rec_spark.features import layout
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.lake import own_tables
from rec_spark.lake.encoded_table import PARTITION, USUAL_BAG_SIZE
from rec_spark.lake.splits import SPLIT
from rec_spark.past.history import HistoryView, with_history
from rec_spark.recommenders.fitting.model_inputs import Fitting
from rec_spark.recommenders.preparation import FittedRows
from rec_spark.recommenders.retrieval.kind import Retrieval
from rec_spark.workspace.manifests import PreparedData


class SequenceRetrieval(Retrieval):
    def prepare(self, fitting: Fitting, rows: SplitRows) -> PreparedData:
        data = super().prepare(fitting, rows)
        features = FittedFeatures.read(storage.join(fitting.folder, FILE_NAME))
        lengths_column, *_ = layout.bag_columns(features).values()
        training = own_tables.read(self.context.spark, data.table).where(F.col(PARTITION) == "train")
        mean_length = training.agg(F.avg(lengths_column)).collect()[0][0]
        if mean_length is None:
            raise RecSparkError(
                "No user has two training rows, so there is no order to learn. Check features.history.by. If each row "
                "has a list of items, set data.list_separator to what separates them."
            )
        label = data.label.model_copy(update={"window_length": mean_length})
        return data.model_copy(update={"label": label, "rows": rows.sizes()})

    def _with_histories(self, fitting: Fitting, fitted: FittedRows) -> tuple[FittedRows, int]:
        history = HistoryView.of(fitted.features)
        assert history is not None
        events = fitted.rows.frame.where(history.is_event | (F.col(SPLIT) != "train"))
        windows = with_history(events, history, time=str(self.config.time_column), in_windows=True)
        return fitted.with_frame(windows), fitting.ingested.max_total_rows // USUAL_BAG_SIZE + 1
