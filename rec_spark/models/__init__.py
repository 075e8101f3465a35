"""The networks, which turn embeddings and numeric features into scores. The names here are public."""

from rec_spark.config.model import ModelOptions, RetrieverOptions
from rec_spark.models.layers import mlp
from rec_spark.models.network import Embeddings, Network
from rec_spark.models.retriever import Retriever

__all__ = ["Embeddings", "ModelOptions", "Network", "Retriever", "RetrieverOptions", "mlp"]
