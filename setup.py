"""The package's metadata. `requirements/` locks the sets of versions that CI tests."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent


def read_version() -> str:
    """Read the version from the package's source, since the package may not be importable while it is built."""
    source = (HERE / "rec_spark" / "__init__.py").read_text(encoding="utf-8")
    (version,) = re.findall(r'^__version__ = "(.+)"$', source, re.MULTILINE)
    return version


def torch_release(minor: int) -> list[str]:
    """torch, torchrec and FBGEMM are released together, but state no bounds on each other."""
    marker = 'sys_platform == "linux" and platform_machine == "x86_64"'
    return [f"torch==2.{minor}.*", *(f"{name}==1.{minor - 5}.*; {marker}" for name in ("torchrec", "fbgemm-gpu"))]


setup(
    name="rec-spark",
    version=read_version(),
    description="Train and ship deep recommenders on a lakehouse",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["rec_spark", "rec_spark.*"]),
    package_data={"rec_spark": ["py.typed", "templates/*.html"]},
    entry_points={"console_scripts": ["rec-spark = rec_spark.cli:main"], "rec_spark": ["task = rec_spark.cli:task"]},
    # A cluster has a Spark and a torch of its own, which the wheel must not replace. The extras bring them.
    install_requires=[
        "torch<2.15",
        "lightning>=2.6,<2.7",
        "mlflow>=3.18,<4",
        "pyarrow>=14.0.2",
        "numpy>=1.26",
        "pandas>=2.2,<3",
        "filelock>=3.12",
        "fsspec>=2024.6",
        "jinja2>=3.1",
        "matplotlib>=3.8",
        "optuna>=4,<6",
        "packaging>=23",
        "psutil>=5.9",
        "pydantic>=2.12,<3",
        "pyyaml>=6",
        "requests>=2.31",
        "rich>=13",
        "safetensors>=0.5",
        "scikit-learn>=1.3",
        "scipy>=1.11",
        "sqlglot>=30,<31",
        "typer>=0.16",
        "typing-extensions>=4.4",
    ],
    extras_require={
        "spark": ["pyspark>=3.5,<4.3", "delta-spark>=3.3,<4.5"],
        **{f"torch2{minor}": torch_release(minor) for minor in range(11, 15)},
        # Petastorm needs pyarrow 14 and NumPy 1, which rule out later releases of torch and pyspark.
        "petastorm": [
            "petastorm==0.13.1",
            "pyarrow==14.0.2",
            "numpy<2",
            "setuptools<70",
            *torch_release(11),
            "pyspark>=3.5,<4.1",
            "delta-spark>=3.3,<4.1",
        ],
        "forecast": ["neuralforecast>=3.3,<3.4"],
        "chronos": ["chronos-forecasting>=2.2,<4"],
        "trees": ["lightgbm>=4"],
        "text": ["transformers>=5,<6"],
        "faiss": ["faiss-cpu>=1.9"],
        "s3": ["s3fs"],
        "azure": ["adlfs>=2026.2"],
        "gcs": ["gcsfs"],
    },
)
