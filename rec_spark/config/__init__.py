"""The YAML file that describes a pipeline. This package imports no heavy library, so a config is checked at once."""

from rec_spark.config.root import Config

__all__ = ["Config"]
