"""The YAML file that describes a pipeline. Nothing here imports a heavy library, so mistakes are answered at once."""

from rec_spark.config.root import Config

__all__ = ["Config"]
