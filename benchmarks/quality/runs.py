"""One method on one task with one seed, and the files that keep its output and its result."""

import hashlib
import json
import time
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel
from threadpoolctl import threadpool_limits

import rec_spark
from benchmarks.quality.measures import TOP
from benchmarks.quality.splits import asked_items, given_lines, read_rows
from benchmarks.quality.task import Baseline, Method, Model, Task
from rec_spark.config.load import parse_config

BENCHMARK = Path(__file__).parent
BASELINE_LIBRARIES = ("numpy", "scikit-learn", "lightgbm", "implicit")
MODEL_LIBRARIES = ("numpy", "torch", "torchrec", "lightning", "pyspark", "neuralforecast", "transformers")


class Result(BaseModel):
    fingerprint: str
    figures: dict[str, float]
    """The value of each measure, by its name."""
    seconds: float


@dataclass(frozen=True)
class Run:
    folder: Path
    task: Task
    method: Method
    seed: int
    overrides: dict[str, Any] = field(default_factory=dict)
    """Keys of our config that the user has set."""

    @property
    def name(self) -> str:
        return f"{self.task.name}-{self.method.name}-seed{self.seed}"

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the rows, the code, the libraries' versions and the settings that the result depends on."""
        if isinstance(self.method, Baseline):
            method_parts = [_code_digest(BENCHMARK / "baselines", BASELINE_LIBRARIES)]
        else:
            settings = json.dumps([self.task.settings, self.method.overrides, self.overrides], default=str)
            method_parts = [_code_digest(Path(rec_spark.__file__).parent, MODEL_LIBRARIES), settings]
        files = [self._file("train.csv"), self._file("test.csv"), BENCHMARK / "measures.py"]
        if self.task.items:
            files.append(self._file("items.csv"))
        return _digest(files, method_parts)

    def kept_result(self) -> Result | None:
        """The result in the folder, whatever its fingerprint."""
        path = self._file(f"{self.name}.json")
        return Result.model_validate_json(path.read_bytes()) if path.exists() else None

    def execute(self) -> Result:
        started = time.perf_counter()
        # The fingerprint is taken first, so that it describes the inputs as they were when the run began.
        fingerprint = self.fingerprint
        output_path = self._file(f"{self.name}.csv")
        train, test = read_rows(self._file("train.csv")), read_rows(self._file("test.csv"))
        if isinstance(self.method, Baseline):
            items = {"items": read_rows(self._file("items.csv"))} if self.method.reads_items else {}
            # With one thread the figures do not depend on the number of cores.
            with threadpool_limits(1):
                predictions = self.method.predict(train, test.drop(columns=self.task.label), self.seed, **items)
            predictions.to_csv(output_path, index=False)
        else:
            self._train_and_predict(self.method, train, test, output_path)
        output = read_rows(output_path)
        figures = {measure.name: measure.compute(train, test, output) for measure in self.task.measures}
        result = Result(fingerprint=fingerprint, figures=figures, seconds=time.perf_counter() - started)
        unfinished = self._file(f"{self.name}.unfinished")
        unfinished.write_text(result.model_dump_json())
        unfinished.replace(self._file(f"{self.name}.json"))
        return result

    def _train_and_predict(self, model: Model, train: pd.DataFrame, test: pd.DataFrame, output_path: Path) -> None:
        """The first pipeline starts a Spark session, and the later ones find it."""
        overrides: dict[str, Any] = {
            # A pipeline skips a finished stage even if our code has changed, so other code gets another pipeline.
            "name": f"{self.name}-{self.fingerprint}",
            "workspace": str(self.folder / "workspace"),
            "data.source": str(self._file("train.csv")),
            "train.processes": 1,
            "train.seed": self.seed,
        }
        if "split" in self.task.settings:
            overrides["split.seed"] = self.seed
        if self.task.items:
            overrides["data.joins"] = [{"source": str(self._file("items.csv")), "key": "movieId", "static": True}]
        if self.task.output == "recommend":
            # The table has its own baselines, which are tuned.
            overrides["evaluate.als"] = False
        settings, overrides = self.task.config_of(model, overrides)
        pipeline = rec_spark.Pipeline(parse_config(settings, overrides | self.overrides))
        model_uri = pipeline.run().model_uri
        if self.task.output == "score":
            pipeline.score(str(self._file("test.csv")), output_path, model=model_uri)
        elif self.task.output == "recommend":
            users = test[["userId"]].drop_duplicates().merge(train[["userId"]].drop_duplicates())
            pipeline.recommend(output_path, top=TOP, queries=users, candidates=self._new_items(), model=model_uri)
        elif self.task.output == "audience":
            pipeline.audience(asked_items(train), output_path, top=TOP, model=model_uri)
        elif self.task.output == "complete":
            pipeline.complete(given_lines(test), output_path, top=TOP, model=model_uri)
        else:
            pipeline.forecast(output=output_path, model=model_uri)

    def _new_items(self) -> pd.DataFrame | None:
        items = read_rows(self._file("items.csv")) if self.task.items else pd.DataFrame()
        return items.loc[items.is_new, ["movieId"]] if "is_new" in items else None

    def _file(self, name: str) -> Path:
        return self.folder / self.task.name / name


@cache
def _code_digest(package: Path, libraries: tuple[str, ...]) -> str:
    return _digest(sorted(package.rglob("*.py")), [version(library) for library in libraries])


def _digest(files: list[Path], texts: list[str]) -> str:
    file_digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    return hashlib.sha256(json.dumps([file_digests, texts]).encode()).hexdigest()[:12]
