"""Train and ship deep recommenders on a lakehouse."""

from typing import TYPE_CHECKING, Any

from rec_spark.errors import RecSparkError

if TYPE_CHECKING:
    from rec_spark.arms import assign_arms
    from rec_spark.pipeline import Pipeline
    from rec_spark.result import Result

# setup.py reads this line as text, so it must stay a string literal.
__version__ = "0.2.0"

__all__ = ["Pipeline", "RecSparkError", "Result", "assign_arms"]


def __getattr__(name: str) -> Any:
    # The import is lazy because a served model imports this package too, on machines that have no Spark.
    if name == "assign_arms":
        from rec_spark import arms

        return arms.assign_arms
    if name in __all__:
        from rec_spark.installation import require_spark

        require_spark()
        from rec_spark import pipeline

        return getattr(pipeline, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
