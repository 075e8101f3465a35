"""The keys and the methods that every config has, whatever family of models it trains."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from pydantic import field_validator, model_validator
from typing_extensions import Self

from rec_spark import storage
from rec_spark.config.columns import NUMBER_KINDS, Kind, RequiredColumn, names_of
from rec_spark.config.data import Data, Join, Label, Split
from rec_spark.config.section import Section
from rec_spark.config.series import Series
from rec_spark.config.tracking import Mlflow
from rec_spark.config.train import Train
from rec_spark.config.tune import Tune
from rec_spark.errors import RecSparkError, listing, settings_without_secrets
from rec_spark.metrics.definitions import Metric, metric_named

# The name of the variant, in a config that trains only one model.
ONLY_MODEL = "model"
DEFAULT_TIME_COLUMN = "timestamp"
# Followed by its name, this is the role of a user's own table of candidates among the ingested sources.
PROPOSALS_ROLE = "candidates_"
_CREDENTIAL_NAME = re.compile("token|secret|password|credential|key|auth|cookie", re.IGNORECASE)


class Variant(NamedTuple):
    """One model to train: its `model` section with every default filled in, and its `train` section."""

    model: dict[str, Any]
    train: Train


class Config(Section):
    """A config describes one pipeline, from its source to its registered model."""

    FAMILY: ClassVar[str]
    """The key of the family of models. A registered model records it, so it can never change."""
    FAMILY_NAME: ClassVar[str]
    """The name used in error messages, such as "A recommender"."""

    name: str
    """The name of the pipeline. It also names the pipeline's folder, its MLflow experiment and its registered model."""
    workspace: str = "work"
    """The location of the pipelines' folders: a folder, a volume or an object store URL that the driver and all the
    executors can reach."""
    data: Data = Data()
    train: Train = Train()
    mlflow: Mlflow = Mlflow()
    tune: Tune = Tune()

    @field_validator("name")
    @classmethod
    def _check_folder_name(cls, name: str) -> str:
        if not name[:1].isalnum() or not all(letter.isalnum() or letter in "_-." for letter in name):
            raise ValueError(f"{name!r} must start with a letter or digit, and hold only those, '_', '-' and '.'")
        return name

    @model_validator(mode="after")
    def _check_metric_names(self) -> Self:
        for key, name, metrics in (
            ("train.monitor", self.train.monitor, self.validation_metrics),
            ("mlflow.gate.metric", self._gate_metric_name, self.evaluation_metrics),
        ):
            try:
                _chosen_metric(name, metrics)
            except KeyError as error:
                known = listing(metric.name for metric in metrics)
                raise ValueError(f"{key} is {error}, but the metrics are {known}") from None
        return self

    @model_validator(mode="after")
    def _check_joins_are_versioned(self) -> Self:
        time = self.time_column
        for join in self.data.joins:
            if join.time and not time:
                raise ValueError("a join with `time` needs the rows' own time. Name its column in data.time")
            # A table whose key has the time already has a row for each time.
            if time and time not in join.key:
                join.require_time_or_static(f"the entry of data.joins for {storage.without_secrets(join.source)}")
        return self

    @model_validator(mode="after")
    def _check_keys_of_events(self) -> Self:
        for key in ("order", "list_separator", "events", "basket") if self.FAMILY != "recommender" else ():
            if getattr(self.data, key):
                raise ValueError(f"data.{key} is for a recommender's events. Remove it")
        return self

    @property
    @abstractmethod
    def validation_metrics(self) -> tuple[Metric, ...]:
        """The metrics that training computes on the validation split. The first is the default `train.monitor`."""

    @abstractmethod
    def required_columns(self, columns: list[str] | None = None, *, main: bool = True) -> list[RequiredColumn]:
        """Return the columns that a source must have, with globs matched against `columns`.

        Only the `main` source is split, so only it needs the columns that the split reads.
        """

    @abstractmethod
    def preparation(self) -> object:
        """Return every setting that affects what `prepare` makes of the ingested rows. The result is fingerprinted."""

    @abstractmethod
    def variants(self) -> dict[str, Variant]:
        """Return the models to train, by name."""

    @property
    def refits_only_if_cheap(self) -> bool:
        return False

    def selection(self) -> object:
        """Return the settings, besides `variants`, that affect what `train` chooses. The result is fingerprinted."""
        return None

    @property
    def evaluation_metrics(self) -> tuple[Metric, ...]:
        return self.validation_metrics

    @property
    def monitor(self) -> Metric:
        """The validation metric that picks the best checkpoint."""
        return self.monitor_of(self.train)

    def monitor_of(self, train: Train) -> Metric:
        return _chosen_metric(train.monitor, self.validation_metrics)

    @property
    def gate_metric(self) -> Metric:
        """The metric by which a model is compared with the baseline, and with the champion."""
        return _chosen_metric(self._gate_metric_name, self.evaluation_metrics)

    @property
    def guarded_metrics(self) -> tuple[Metric, ...]:
        """The metrics in which a new version must be no worse than the champion, whatever it gains in others."""
        return ()

    @property
    def _gate_metric_name(self) -> str | None:
        return self.mlflow.gate.metric if self.mlflow.gate else None

    @property
    def group(self) -> str | None:
        """The column that groups the rows into lists or time series, if there is one."""
        return None

    @property
    def time_column(self) -> str | None:
        if self.data.time:
            return self.data.time
        return DEFAULT_TIME_COLUMN if self.data.window or self.data.as_of else None

    def joins_to_rows(self, key: Sequence[str]) -> bool:
        """Whether a side table with this key should match the source's own rows."""
        return True

    @property
    def looks_for_time(self) -> bool:
        """Whether a column `timestamp` that the config does not name would decide the split."""
        return False

    def with_default_time(self) -> Self:
        """Return the config with `timestamp` as its time, which its joins must then account for."""
        if unversioned := [join for join in self.data.joins if not join.static and DEFAULT_TIME_COLUMN not in join.key]:
            table = storage.without_secrets(unversioned[0].source)
            raise RecSparkError(
                f"The rows have a {DEFAULT_TIME_COLUMN}, so the entry of data.joins for {table} must say how its table "
                "changes, or later values could leak into earlier rows. Give it `static: true` if the table never "
                f"changes. Otherwise set `data.time: {DEFAULT_TIME_COLUMN}`, and give it `time: COLUMN` for the column "
                "that says from when each row holds."
            )
        settings = self.model_dump(mode="json", exclude_unset=True)
        settings.setdefault("data", {})["time"] = DEFAULT_TIME_COLUMN
        return self.model_validate(settings)

    @property
    def wide_series(self) -> Series | None:
        """The `series` section, if the main source has one row for each time series."""
        return None

    @property
    def conditions(self) -> list[RequiredColumn]:
        """The columns to compute for every ingested row."""
        return []

    @property
    def carried_parts(self) -> tuple[str, ...]:
        """What the registered model holds besides its weights, and what else shapes it."""
        return ()

    @property
    def proposal_tables(self) -> dict[str, tuple[Join, list[RequiredColumn]]]:
        """By role, the user's own tables of candidates, each with the columns that are read if it has them."""
        return {}

    @property
    def keeps_source_order(self) -> bool:
        """Whether the raw table records the source's order, by which some stored models and row keys break ties."""
        return False

    @property
    def implied_columns(self) -> dict[str, str]:
        """The columns that a source may lack, each with the value that every row then has."""
        return {}

    @property
    def number_patterns(self) -> list[str]:
        """The names or globs of the numeric columns, from which a text file's decimal mark is detected."""
        return names_of(self.required_columns(), kinds=NUMBER_KINDS)

    def as_stored(self, settings: dict[str, Any]) -> Self:
        """Return the config with which a registered model read and split its rows, placed in this workspace."""
        sections = {key: value for key, value in settings.items() if key not in ("train", "tune", "mlflow")}
        return self.model_validate(sections | {"name": self.name, "workspace": self.workspace})

    def shareable(self, **options: Any) -> dict[str, Any]:
        """Return the settings in JSON types, with no password or token in any URL."""
        return without_credentials(self.model_dump(mode="json", **options))


class LabelledConfig(Config):
    """A config whose rows are divided into splits, and may each have a label."""

    label: Label = Label()
    split: Split = Split()

    @model_validator(mode="after")
    def _check_label_task(self) -> Self:
        if self.label.task == "regression" and self.label.binarize is not None:
            raise ValueError("`label.task: regression` takes no label.binarize. Remove one of the two")
        return self

    @model_validator(mode="after")
    def _resolve_split_and_refit(self) -> Self:
        if self.time_column:
            self._resolve("split", self.split.with_defaults({"method": "time"}))
        if self.split.method == "time" and not (self.data.validation and self.data.test):
            self._resolve("train", self.train.with_defaults({"refit": True}))
        return self

    @property
    def looks_for_time(self) -> bool:
        says_how = self.split.model_fields_set - {"fractions"} or self.data.validation or self.data.test
        is_taken = DEFAULT_TIME_COLUMN in map(str.lower, names_of(self.required_columns()))
        return not (self.time_column or says_how or is_taken)

    @property
    def group(self) -> str | None:
        return self.label.group

    @property
    def time_column(self) -> str | None:
        if self.split.method in ("time", "last_n"):
            return super().time_column or DEFAULT_TIME_COLUMN
        return super().time_column

    @property
    def splits_within_lists(self) -> bool:
        """Whether a list's rows are assigned to the splits one by one. Otherwise each list stays whole."""
        return False

    def user_column(self, columns: list[str]) -> str | None:
        """Return the column that identifies the user, whose last rows the split method `last_n` holds out."""
        return self.split.by

    def required_target_columns(self, label_kind: Kind, *, main: bool) -> list[RequiredColumn]:
        """Return the columns that `label` names and, for the `main` source, those that the split needs."""
        label, split = self.label, self.split
        named: list[tuple[str | None, Kind, str]] = [
            (label.column, label_kind, "label.column"),
            (label.weight, "amount", "label.weight"),
            (label.group, "key", "label.group"),
            (self.data.order, "order", "data.order"),
        ]
        if main:
            named += [
                (self.time_column, "time", "data.time"),
                (split.column, "part", "split.column"),
                (split.by, "id", "split.by"),
                *((name, "id", "split.key") for name in split.key),
            ]
        return [RequiredColumn(name, kind, key) for name, kind, key in named if name]


def without_credentials(settings: Any, *, to_run_again: bool = False) -> Any:
    """Return dumped settings with the secrets in URLs removed, and every argument of a callback masked.

    A config that is `to_run_again` needs those arguments, so it loses only the ones that mention a credential.
    """
    if isinstance(settings, list | tuple):
        return type(settings)(without_credentials(each, to_run_again=to_run_again) for each in settings)
    if not isinstance(settings, dict):
        return settings_without_secrets(settings)
    cleaned = {key: without_credentials(value, to_run_again=to_run_again) for key, value in settings.items()}
    if isinstance(arguments := cleaned.get("init_args"), dict):
        masked = [name for name, value in arguments.items() if not to_run_again or _mentions_credential(name, value)]
        cleaned["init_args"] = arguments | dict.fromkeys(masked, "***")
    return cleaned


def _mentions_credential(name: str, value: Any) -> bool:
    return bool(_CREDENTIAL_NAME.search(f"{name} {value}" if isinstance(value, dict | list) else name))


def _chosen_metric(name: str | None, metrics: tuple[Metric, ...]) -> Metric:
    return metric_named(name.replace("@", "_at_"), metrics) if name else metrics[0]
