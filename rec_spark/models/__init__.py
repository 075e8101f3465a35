"""Networks and losses: embeddings and numeric features in, scores out."""

from rec_spark.config.model import ModelOptions
from rec_spark.models.layers import mlp
from rec_spark.models.network import Embeddings, Network

__all__ = ["Embeddings", "ModelOptions", "Network", "mlp"]
