"""The contract suite that every network passes. It needs pytest, and no Spark or Java.

Subclass a contract in a test module, and name your network:

    class TestFactorization(NetworkContract):
        model = {"type": "my_models.Factorization"}
"""

import pytest

pytest.register_assert_rewrite("rec_spark.testing.contracts")

from rec_spark.testing.contracts import NetworkContract, RetrieverContract  # noqa: E402

__all__ = ["NetworkContract", "RetrieverContract"]
