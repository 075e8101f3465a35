"""A recommender's config, and the rules that span its sections."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationError, model_validator
from typing_extensions import Self

from rec_spark.config.candidates import Candidates, CandidateSource
from rec_spark.config.columns import Kind, RequiredColumn, VectorColumn, history_condition, is_glob
from rec_spark.config.data import Join, Label, LabelEntry
from rec_spark.config.features import Categorical, Features
from rec_spark.config.model import (
    AUTO,
    BUILT_IN,
    LIST_MEMBERS,
    ROW_MEMBERS,
    ModelOptions,
    PortfolioOptions,
    RetrieverOptions,
    TwoTowerOptions,
    network_options,
    parse_options,
)
from rec_spark.config.root import DEFAULT_TIME_COLUMN, ONLY_MODEL, PROPOSALS_ROLE, LabelledConfig, Variant
from rec_spark.config.section import DefaultRule, Section, as_list
from rec_spark.config.serving import Serving
from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.metrics.definitions import CANDIDATE_RECALL, Metric, top_k_metrics
from rec_spark.tasks import CANDIDATES_LOSS, IMPLICIT_FEEDBACK_LOSS, task_for
from rec_spark.tasks.several_labels import FittedLabel
from rec_spark.tasks.task import Task

_FEATURE_KINDS: dict[str, Kind] = {
    "categorical": "id",
    "crosses": "id",
    "multi_hot": "ids",
    "numeric": "number",
    "text": "text",
}
_DEFAULT_NUMERIC_BINS = 16
# A source of candidates is trained several times in a run, and has no validation rows to stop it early.
_RETRIEVER_EPOCHS = 5
PROPOSAL_SCORE = "score"

Cutoff = Annotated[int, Field(gt=0, le=10_000)]


class Evaluate(Section):
    """How a recommender is measured."""

    top: Cutoff | Annotated[tuple[Cutoff, ...], Field(min_length=1)] = (10, 20, 50)
    """For implicit feedback, the k of NDCG@k and Recall@k, or a list of several. The gate uses the first."""
    by: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """Columns by which the metrics are broken down. Each column's 20 most frequent values are shown apart."""
    als: Annotated[bool, DefaultRule("`true` up to two million training rows")] = False
    """For implicit feedback, whether to train and measure Spark's ALS too. Over Spark Connect, or with a workspace on a
    Databricks volume, it runs only if this is set."""

    @property
    def cutoffs(self) -> tuple[int, ...]:
        return (self.top,) if isinstance(self.top, int) else tuple(dict.fromkeys(self.top))


class RecommenderConfig(LabelledConfig):
    """A pipeline that trains a recommender."""

    FAMILY = "recommender"
    FAMILY_NAME = "A recommender"

    features: Features
    model: Annotated[SerializeAsAny[ModelOptions], BeforeValidator(parse_options)]
    evaluate: Evaluate = Evaluate()
    labels: tuple[LabelEntry, ...] = ()
    candidates: Candidates | None = None
    serving: Serving = Serving()

    @model_validator(mode="before")
    @classmethod
    def _default_loss_without_label(cls, settings: Any) -> Any:
        label = settings.get("label", {})
        model = settings.get("model")
        if isinstance(label, dict) and not (label.get("column") or settings.get("labels")) and isinstance(model, dict):
            loss = CANDIDATES_LOSS if settings.get("candidates") else IMPLICIT_FEEDBACK_LOSS
            return settings | {"model": {"loss": loss} | model}
        return settings

    @model_validator(mode="before")
    @classmethod
    def _default_split_of_candidates(cls, settings: Any) -> Any:
        candidates = settings.get("candidates")
        if isinstance(candidates, dict) and "horizon" in candidates and "split" not in settings:
            return settings | {"split": {"method": "time", "validation": candidates["horizon"]}}
        return settings

    @model_validator(mode="before")
    @classmethod
    def _default_candidate_of_sequence_model(cls, settings: Any) -> Any:
        model, features = settings.get("model"), settings.get("features")
        if not isinstance(model, dict) or not isinstance(features, dict):
            return settings
        options_class, _ = BUILT_IN.get(str(model.get("type")), (ModelOptions, ""))
        if options_class.ATTENDS_TO_HISTORY and not features.get("history"):
            raise ValueError(f"{model['type']} needs features.history, such as {{column: itemId, by: userId}}")
        if options_class.IS_SEQUENTIAL and isinstance(features["history"], dict):
            return settings | {"model": {"candidate": [features["history"].get("column")]} | model}
        return settings

    @model_validator(mode="before")
    @classmethod
    def _default_sides_of_portfolio(cls, settings: Any) -> Any:
        """With no label, the rows of two categorical features are events of a user and an item."""
        model, features, label = (settings.get(key, {}) for key in ("model", "features", "label"))
        if not all(isinstance(each, dict) for each in (model, features, label)) or {"query", "candidate"} & set(model):
            return settings
        is_labelled = label.get("column") or settings.get("labels") or settings.get("candidates")
        if is_labelled or model.get("type") not in (AUTO, *LIST_MEMBERS):
            return settings
        ids = features.get("categorical")
        if set(features) != {"categorical"} or not isinstance(ids, list) or [*map(type, ids)] != [str, str]:
            raise ValueError(
                f"with no label.column, {model['type']} makes lists, and needs the features of the user in model.query "
                "and those of the item in model.candidate, each with its id first"
            )
        return settings | {"model": model | {"query": ids[:1], "candidate": ids[1:]}}

    @model_validator(mode="after")
    def _check_members(self) -> Self:
        portfolio = self.portfolio
        if self.train.budget and not (portfolio and portfolio.type == AUTO):
            raise ValueError(
                "train.budget is for `model.type: auto`. To bound one network's training, set train.max_steps"
            )
        if portfolio is None:
            return self
        if portfolio.members and portfolio.type != AUTO:
            raise ValueError("model.members is for `model.type: auto`")
        known = (*(ROW_MEMBERS if self.task.has_label else LIST_MEMBERS), portfolio.NETWORK)
        for name in portfolio.named_members:
            if name not in known:
                task = "rows with a label" if self.task.has_label else "lists from events with no label"
                raise ValueError(
                    f"the models for {task} are {listing(known)}, and not {name!r}.{suggestion(name, known)}"
                )
        if "repeats" in portfolio.named_members and not (self.data.repeats or self.data.events):
            raise ValueError("`repeats` lists what a user has had, so it needs `data.repeats: true`")
        if "content" in portfolio.named_members and len(getattr(portfolio, "candidate", ())) < 2:
            raise ValueError("`content` needs a text or an attribute of the item in model.candidate, after its id")
        return self

    @model_validator(mode="after")
    def _check_keys_of_lists(self) -> Self:
        data, serving = self.data, self.serving
        for key, value in (("data.events", data.events), ("data.basket", data.basket), ("serving.live", serving.live)):
            if value and not self.implicit_item:
                raise ValueError(f"{key} is for a model that makes lists from events with no label")
        if serving.live and not data.time:
            raise ValueError("serving.live needs the events' times. Name their column in data.time")
        if serving.live:
            parts = ("joins", "past") if data.joins else ("past",)
            self._resolve("serving", serving.model_copy(update={"carry": tuple(sorted({*serving.carry, *parts}))}))
        if self.label.position and not (self.task.has_label and not self.candidates):
            raise ValueError("label.position is for a ranker that learns from a label")
        sources = {name for entry in self.features.entries for name in entry.sources}
        if self.label.position in sources:
            raise ValueError(
                f"{self.label.position!r} is label.position, which serving lacks, so it cannot be a feature"
            )
        return self

    @model_validator(mode="after")
    def _resolve_defaults(self) -> Self:
        kinds, features, history = self.data.events, self.features, self.features.history
        if self.model.IS_SEQUENTIAL and kinds and history and kinds.column not in history.attributes:
            changes = {
                "categorical": (*features.categorical, Categorical(column=kinds.column)),
                "history": history.model_copy(update={"attributes": (*history.attributes, kinds.column)}),
            }
            self._resolve("features", features.model_copy(update=changes))
        if isinstance(self.model, TwoTowerOptions) and self.has_item_content and not self.task.has_label:
            self._resolve("model", self.model.with_defaults(self.model.CONTENT_DEFAULTS))
        self._resolve("train", self.train.with_defaults(self.model.train_defaults()))
        if self.portfolio and not (self.data.validation or self.data.test or self.split.method == "column"):
            self._resolve("train", self.train.with_defaults({"refit": True}))
        return self

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if not self.declared_labels:
            return self
        if self.label.group or self.model.loss != "bce":
            raise ValueError(
                "`labels` and a regression have their own losses, so they take no label.group or model.loss"
            )
        if not self.labels:
            return self
        first = self.labels[0]
        if self.label.column not in (None, first.column):
            raise ValueError("give either `labels` or label.column")
        if len({label.metric_suffix.lower() for label in self.declared_labels}) < len(self.labels):
            raise ValueError("`labels` names one column twice, or two that differ only in punctuation or letter case")
        if any(entry.task == "regression" and entry.binarize is not None for entry in self.labels):
            raise ValueError("a regression in `labels` takes no `binarize`")
        if not any(entry.loss_weight for entry in self.labels):
            raise ValueError("every `loss_weight` in `labels` is 0, so nothing would be learned")
        if len(self.labels) > 1 and not self.model.TAKES_SEVERAL_LABELS:
            raise ValueError(
                f"{self.model.type} gives one score for each row. For several labels, choose a model such as mmoe"
            )
        # A history keeps the rows in which the first label is positive.
        self._resolve("label", self.label.with_defaults({"column": first.column}))
        return self

    @model_validator(mode="after")
    def _check_candidates(self) -> Self:
        if self.model.retrieval_sides() and (self.candidates or self.features.counts):
            raise ValueError(
                f"`candidates` and features.counts are for a ranker, such as dcn. {self.model.type} can be one of the "
                "sources in candidates.from"
            )
        if not (candidates := self.candidates):
            return self
        if self.label != Label() or self.labels or not self.task.has_label:
            raise ValueError(
                "with `candidates`, the label is whether the query went on to take the item. So leave out `label`, "
                "`labels` and `loss: softmax`, and choose the events with data.where"
            )
        if self.split.method != "time" or self.data.validation or self.data.test:
            raise ValueError("`candidates` needs `split.method: time`, and no data.validation or data.test")
        for source in candidates.sources:
            if source.source:
                source.require_time_or_static(f"the entry of candidates.from for {source.label}")
        if not self.data.repeats and any(source.type == "repeats" for source in candidates.sources):
            raise ValueError("the source `repeats` proposes what a query has had, so it needs `data.repeats: true`")
        if (total := sum(source.top for source in candidates.sources)) > self.max_list_length:
            raise ValueError(f"the sources propose up to {total:,} items, and the limit is {self.max_list_length:,}")
        if self.data.joins and set(self.serving.carry) == {"past"}:
            raise ValueError("the candidates' features come from the side tables, so serving.carry needs `joins` too")
        history = self.features.history
        if history and (history.by, history.column) != (candidates.query, candidates.item):
            raise ValueError("with `candidates`, features.history must be of the query's items")
        if len(self._history_conditions) > 1:
            raise ValueError("the histories of the ranker and of its retrievers can have only one `where` between them")
        return self

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        label = self.label
        task = self.task
        history = self.features.history
        sources = [name for entry in self.features.entries for name in entry.sources]
        if self.model.IS_SEQUENTIAL and (label.weight or not history or len(sources) > 1 + len(history.attributes)):
            raise ValueError(
                f"{self.model.type} takes no label.weight, and no feature but the item and features.history.attributes"
            )
        if not (label.column or self.candidates) and (task.has_label or self.model.retrieval_sides() is None):
            raise ValueError(
                "label.column is missing. Only a two_tower model, or another retriever, with `loss: softmax` does "
                "without one"
            )
        if not task.has_label and (label.column or label.group or label.binarize is not None):
            raise ValueError(
                f"under `loss: {self.model.loss}` every row is a positive, so `label` takes only `weight`. "
                "Choose the rows with data.where, such as `rating >= 4`"
            )
        if self.recency not in ("auto", "none") and (task.has_label or not self.time_column):
            raise ValueError("a half-life in model.recency needs data.time, and implicit feedback with no label")
        if task.has_lists and not (label.group or self.candidates):
            raise ValueError(f"model.loss is {self.model.loss}, which ranks lists. Set label.group to form them")
        sources += [name for count in self.features.counts for name in count.by]
        for name in self.label_columns:
            if name in sources:
                raise ValueError(f"{name!r} is the label, so it cannot be a feature too")
        if self.time_column in sources:
            raise ValueError(f"{self.time_column!r} is the rows' time, so it cannot be a feature too. Copy the column")
        if not any(map(is_glob, sources)):
            # With no globs to match, the features can be checked before any source is opened.
            self.features_among([])
        return self

    @property
    def task(self) -> Task:
        has_lists = bool(self.label.group or self.candidates)
        return task_for(
            self.model.loss, has_lists=has_lists, is_sequential=self.model.IS_SEQUENTIAL, labels=self.declared_labels
        )

    @property
    def portfolio(self) -> PortfolioOptions | None:
        """The `model` section, if it is of `auto` or of a simple model."""
        return self.model if isinstance(self.model, PortfolioOptions) else None

    @property
    def label_columns(self) -> list[str]:
        return [entry.column for entry in self.labels] or ([self.label.column] if self.label.column else [])

    @property
    def declared_labels(self) -> tuple[FittedLabel, ...]:
        """The entries of `labels`, or the one label of a regression, before they are fitted."""
        if not self.labels and self.label.task == "regression":
            return (FittedLabel(column=str(self.label.column), kind="regression"),)
        is_blend = any(entry.score_weight is not None for entry in self.labels)
        return tuple(
            FittedLabel(
                column=entry.column,
                kind=entry.task,
                loss_weight=entry.loss_weight,
                score_weight=entry.score_weight or 0.0 if is_blend else float(index == 0),
            )
            for index, entry in enumerate(self.labels)
        )

    @property
    def numeric_bins(self) -> int:
        if self.features.numeric_bins is not None:
            return self.features.numeric_bins
        return _DEFAULT_NUMERIC_BINS if self.features.counts or self.candidates or self.labels else 0

    @property
    def retriever_configs(self) -> dict[str, "RecommenderConfig"]:
        """The config of each retriever among the sources of candidates, by the source's name."""
        sources = self.candidates.sources if self.candidates else ()
        return {source.label: self._retriever_config(source) for source in sources if source.is_retriever}

    def _retriever_config(self, source: CandidateSource) -> "RecommenderConfig":
        assert self.candidates is not None
        inherited = self.train.model_dump(include=self.train.PLACEMENT - {"sharding"} | {"seed"}, exclude_unset=True)
        if "max_steps" not in source.train:
            inherited["epochs"] = _RETRIEVER_EPOCHS
        settings = self.candidates.retriever_sections(source) | {
            "name": self.name,
            "workspace": self.workspace,
            "data": self.data.model_copy(update={"time": self.time_column, "basket": None}),
            "split": {"method": "time", "validation": "0d", "test": "0d"},
            "train": inherited | source.train,
        }
        try:
            config = RecommenderConfig.model_validate(settings)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join([source.label, *map(str, fault["loc"])])
            raise ValueError(f"in candidates.from, {where}: {fault['msg'].removeprefix('Value error, ')}") from None
        if config.user_and_item([]) != (self.candidates.query, self.candidates.item):
            raise ValueError(f"the sides of {source.label} must start with candidates.query and candidates.item")
        return config

    @property
    def proposal_tables(self) -> dict[str, tuple[Join, list[RequiredColumn]]]:
        if not self.candidates:
            return {}
        key = (self.candidates.query, self.candidates.item)
        score = RequiredColumn(PROPOSAL_SCORE, "number", "candidates.from")
        return {
            PROPOSALS_ROLE + source.label: (
                Join(source=source.source, key=key, time=source.time, time_zone=self.data.time_zone),
                [score],
            )
            for source in self.candidates.sources
            if source.source
        }

    @property
    def carried_parts(self) -> tuple[str, ...]:
        return *sorted(set(self.serving.carry)), *(["live"] if self.serving.live else []), *self.serving.context

    @property
    def guarded_metrics(self) -> tuple[Metric, ...]:
        gate = self.mlflow.gate
        return self.task.metric_of_each_label if gate and gate.no_label_worse and not self.candidates else ()

    @property
    def recency(self) -> str:
        return self.model.recency if isinstance(self.model, RetrieverOptions) else "auto"

    @property
    def validation_metrics(self) -> tuple[Metric, ...]:
        return self.task.validation_metrics

    @property
    def evaluation_metrics(self) -> tuple[Metric, ...]:
        if self.candidates:
            return *top_k_metrics(self.evaluate.cutoffs), CANDIDATE_RECALL
        return self.task.evaluation_metrics(self.evaluate.cutoffs)

    @property
    def time_column(self) -> str | None:
        features = self.features
        retires_ids = any(entry.max_idle for entry in features.id_entries)
        if features.history or features.counts or self.candidates or retires_ids:
            return super().time_column or DEFAULT_TIME_COLUMN
        return super().time_column

    @property
    def may_lack_time(self) -> bool:
        """Whether the model needs only the order of the events, and no key asks for their times."""
        data, history = self.data, self.features.history
        durations = [self.split.validation, self.split.test, *(entry.max_idle for entry in self.features.id_entries)]
        uses_durations = any(isinstance(each, str) for each in durations) or self.recency not in ("auto", "none")
        uses_times = data.time or data.window or data.as_of or any(join.time for join in data.joins)
        return self.model.IS_SEQUENTIAL and not (uses_times or uses_durations or (history and history.times))

    @property
    def implicit_item(self) -> str | None:
        """The column of the item, if the rows are events with no label."""
        if self.candidates:
            return self.candidates.item
        sides = self.model.retrieval_sides()
        return sides.candidate[0] if sides and not self.task.has_label else None

    @property
    def conditions(self) -> list[RequiredColumn]:
        return history_condition(next(iter(self._history_conditions), None))

    @property
    def _history_conditions(self) -> set[str]:
        histories = [config.features.history for config in (self, *self.retriever_configs.values())]
        return {history.where for history in histories if history and history.where}

    @property
    def has_item_content(self) -> bool:
        """Whether a retriever can place an item by its text or its vector alone."""
        sides = self.model.retrieval_sides()
        return sides is not None and not set(sides.candidate).isdisjoint(self.features.content_names)

    @property
    def keeps_source_order(self) -> bool:
        return self.model.IS_SEQUENTIAL or any(config.keeps_source_order for config in self.retriever_configs.values())

    @property
    def max_list_length(self) -> int:
        return self.label.max_list_length or self.task.max_list_length

    def required_columns(self, columns: list[str] | None = None, *, main: bool = True) -> list[RequiredColumn]:
        features = self.features if columns is None else self.features_among(columns)
        label_kind: Kind = "label" if self.label.binarize is not None else self.task.label_kind
        required_columns = self.required_target_columns(
            "label" if self.label.task == "regression" else label_kind, main=main
        )
        if self.labels:
            required_columns = [each for each in required_columns if each.key != "label.column"]
        for label in self.labels:
            is_binary = label.task == "binary" and label.binarize is None
            required_columns.append(
                RequiredColumn(label.column, "optional_binary" if is_binary else "optional_label", "labels")
            )
        if self.candidates:
            ids = (self.candidates.query, self.candidates.item)
            required_columns += [RequiredColumn(name, "id", "candidates") for name in ids]
        if self.data.events:
            required_columns.append(RequiredColumn(self.data.events.column, "key", "data.events"))
        if self.data.basket:
            required_columns.append(RequiredColumn(self.data.basket, "id", "data.basket"))
        if self.label.position:
            required_columns.append(RequiredColumn(self.label.position, "amount", "label.position"))
        for key, kind in _FEATURE_KINDS.items():
            required_columns += [
                RequiredColumn(name, kind, f"features.{key}")
                for entry in getattr(features, key)
                for name in entry.sources
            ]
        for entry in features.vector:
            required_columns += [
                VectorColumn(name, "vector", "features.vector", entry.length) for name in entry.sources
            ]
        if features.history:
            required_columns.append(RequiredColumn(features.history.by, "id", "features.history.by"))
        required_columns += [
            RequiredColumn(name, "id", "features.counts") for count in features.counts for name in count.by
        ]
        # The main source's time column is already among its target columns.
        if (features.history or features.counts) and not main:
            required_columns.append(RequiredColumn(str(self.time_column), "time", "data.time"))
        for config in self.retriever_configs.values():
            required_columns += [each for each in config.required_columns(columns) if each not in required_columns]
        return required_columns

    @property
    def replay_step(self) -> str:
        """Two stages say by their horizon how long a list lasts, unless `serving.every` does."""
        is_set = "every" in self.serving.model_fields_set
        return self.candidates.horizon if self.candidates and not is_set else self.serving.every

    def preparation(self) -> object:
        model = self.model
        shape = (model.MIN_COUNT, model.retrieval_sides(), model.ATTENDS_TO_HISTORY, model.IS_SEQUENTIAL, self.recency)
        # The retrievers among the sources of candidates are trained by `prepare`.
        first_stage = (self.candidates, self.train.seed) if self.candidates else None
        rows = (self.label, self.labels, self.split, self.max_list_length)
        steps = self.replay_step if self.implicit_item else None
        return rows, self.features, shape, first_stage, self.train.init_from, steps

    def variants(self) -> dict[str, Variant]:
        return {ONLY_MODEL: Variant(network_options(self.model), self.train)}

    @property
    def refits_only_if_cheap(self) -> bool:
        return "refit" not in self.train.model_fields_set and self.split.method != "time"

    def selection(self) -> object:
        return self.portfolio and (self.portfolio.named_members, self.evaluate.cutoffs[0], self.refits_only_if_cheap)

    @property
    def splits_within_lists(self) -> bool:
        # If the group is also an id that the model learns, holding out whole lists would leave only unseen ids to
        # evaluate the model on.
        if not self.label.group:
            return False
        features = self.features
        id_columns = [name for entry in features.categorical + features.crosses for name in entry.sources]
        if features.history:
            id_columns.append(features.history.by)
        return self.label.group in id_columns

    def user_column(self, columns: list[str]) -> str | None:
        categorical = [entry.name for entry in self.features_among(columns).categorical]
        if self.split.by:
            return self.split.by
        if self.model.IS_SEQUENTIAL and self.features.history:
            return self.features.history.by
        sides = self.model.retrieval_sides()
        if sides and sides.query[0] in categorical:
            return sides.query[0]
        return categorical[0] if categorical else None

    def user_and_item(self, columns: list[str]) -> tuple[str | None, str | None]:
        """Return the columns that most likely hold the user and the item. By default they are the first two ids."""
        features = self.features_among(columns)
        ids = [entry.name for entry in features.categorical]
        sides = self.model.retrieval_sides()
        if self.candidates:
            return self.candidates.query, self.candidates.item
        if sides and self.can_retrieve(features) and not self.model.IS_SEQUENTIAL:
            return sides.query[0], sides.candidate[0]
        if features.history:
            return features.history.by, features.history.column
        user = self.user_column(columns)
        return user, next((name for name in ids if name != user), None)

    def as_stored(self, settings: dict[str, Any]) -> Self:
        # A user's own class may have been edited or removed since. The rows do not depend on it, so a built-in type
        # stands in for it.
        stored_model = settings["model"]
        if stored_model["type"] in BUILT_IN and BUILT_IN[stored_model["type"]][0].IS_SEQUENTIAL:
            model = {"type": stored_model["type"]}
        elif "query" in stored_model and "candidate" in stored_model:
            model = {"type": "two_tower", "query": stored_model["query"], "candidate": stored_model["candidate"]}
        else:
            model = {"type": "dlrm"}
        if "loss" in stored_model:
            model["loss"] = stored_model["loss"]
        return super().as_stored(settings | {"model": model})

    def features_among(self, columns: list[str]) -> Features:
        """Expand the features' globs against a source's columns, and check the keys that refer to features."""
        label = self.label
        reserved = [*self.label_columns, label.weight, label.group, label.position, self.time_column, self.split.column]
        reserved += [self.data.basket, self.data.events.column if self.data.events else None]
        available = [name for name in columns if name not in reserved and not name.startswith("_rec_spark")]
        features = self.features.expanded(available)
        self._check_named_features_exist(features.names)
        self._check_features_are_used(features.names)
        if not self.task.has_label and not self.can_retrieve(features):
            raise RecSparkError(
                "Under `loss: softmax`, the first feature of model.query and of model.candidate is its id, and must "
                "be categorical. No column can be on both sides, and the history belongs to the query."
            )
        return features

    def can_retrieve(self, features: Features) -> bool:
        """Return whether the model can rank a whole catalogue for a query."""
        sides = self.model.retrieval_sides()
        if sides is None:
            return False
        columns_by_feature = {entry.name: entry.sources for entry in features.entries}

        def columns_of(side: tuple[str, ...]) -> set[str]:
            return {column for name in side for column in columns_by_feature.get(name, ())}

        categorical = {entry.name for entry in features.categorical}
        has_query_id = self.model.IS_SEQUENTIAL or sides.query[0] in categorical
        sides_start_with_ids = has_query_id and sides.candidate[0] in categorical
        sides_are_disjoint = columns_of(sides.query).isdisjoint(columns_of(sides.candidate))
        # The history is the only feature that has no entry.
        candidate_has_no_history = all(name in columns_by_feature for name in sides.candidate)
        return sides_start_with_ids and sides_are_disjoint and candidate_has_no_history

    def _check_named_features_exist(self, names: list[str]) -> None:
        names_by_key = {f"model.{key}": named for key, named in self.model.named_features().items()}
        if isinstance(self.train.sharding, dict):
            names_by_key["train.sharding"] = tuple(self.train.sharding)
        for key, named in names_by_key.items():
            for name in named:
                if name not in names:
                    raise RecSparkError(
                        f"{key} names {name!r}, but the features are {listing(names)}.{suggestion(name, names)}"
                    )

    def _check_features_are_used(self, names: list[str]) -> None:
        used = self.model.used_features(names)
        if unused := [name for name in names if name not in used]:
            raise RecSparkError(
                f"features names {listing(unused)}, which the model would not read. "
                f"Add to model.{' or model.'.join(self.model.named_features())}, or remove."
            )
