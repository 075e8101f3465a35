"""Opens a stored recommender as the predictor of its kind."""

from functools import partial
from typing import Any

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.serving.ranking_predictor import RankingPredictor
from rec_spark.serving.retrieval_predictor import RetrievalPredictor
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.state_predictor import StatePredictor
from rec_spark.serving.two_stage_predictor import TwoStagePredictor


def open_predictor(bundle: Bundle, runtime: Runtime) -> Any:
    if not bundle.state:
        return _open_without_state(bundle, runtime)
    return StatePredictor(bundle, runtime, partial(_open_without_state, bundle, runtime))


def _open_without_state(bundle: Bundle, runtime: Runtime) -> RankingPredictor:
    if FittedFeatures.read(storage.join(bundle.features, FILE_NAME)).candidates:
        return TwoStagePredictor(bundle, runtime)
    # Spark's workers compute a retriever's item vectors before it has a catalogue.
    weights = Weights.read(storage.join(bundle.weights, MANIFEST))
    is_retriever = "candidate" in weights.model and weights.has_network
    return RetrievalPredictor(bundle, runtime) if is_retriever else RankingPredictor(bundle, runtime)


# Registered models name this path, so it can never be removed.
Recommender = open_predictor
