"""The tasks of the table. Our models have their default settings, apart from the keys that are given here."""

from benchmarks.quality import measures
from benchmarks.quality.baselines import forecasting, linear, recent, retrieval, trees
from benchmarks.quality.splits import Sources
from benchmarks.quality.task import Baseline, Model, Task

CLASSIFIERS = (Baseline("logistic regression", linear.logistic_regression), Baseline("LightGBM", trees.boosted_trees))
TWO_TOWERS = {"type": "two_tower", "query": ["userId"], "candidate": ["movieId"]}
ID_FEATURES = {"categorical": ["userId", "movieId"]}
SIDE_FEATURES = {
    "categorical": ["userId", "movieId", "gender", "occupation", "zip"],
    "numeric": ["age", "year"],
    "multi_hot": [{"column": "genres", "separator": "|"}],
}
FORECASTERS = (Model("nhits", "`nhits`"), Model("lstm", "`lstm`", {"model.type": "lstm"}))
# The test rows are in a file of their own, which a pipeline does not see until it is trained.
VALIDATE_ON_A_TWENTIETH = {"method": "random", "fractions": [0.95, 0.05, 0]}
VALIDATE_ON_A_TENTH = {"method": "random", "fractions": [0.9, 0.1, 0]}

LIKES = Task(
    name="likes",
    title=f"Likes: a rating of at least {measures.LEAST_LIKED_RATING}",
    data="ml-latest-small",
    split=Sources.likes,
    label="rating",
    measures=(measures.AUROC,),
    settings={
        "label": {"column": "rating", "binarize": measures.LEAST_LIKED_RATING},
        "split": VALIDATE_ON_A_TWENTIETH,
        "features": ID_FEATURES,
        "model": TWO_TOWERS,
    },
    output="score",
    models=(
        Model("one_rank", "`two_tower`, one rank"),
        Model("two_ranks", "`two_tower`, two ranks", {"train.processes": 2}),
    ),
    baselines=CLASSIFIERS,
)

CLICKS = Task(
    name="clicks",
    title="Clicks: a rating of at least 4",
    data="ml-100k, with side features",
    split=Sources.clicks,
    label="label",
    measures=(measures.AUROC, measures.LOG_LOSS),
    settings={
        "label": {"column": "label"},
        "split": VALIDATE_ON_A_TWENTIETH,
        "features": {**SIDE_FEATURES, "crosses": [["gender", "occupation"]]},
        "model": {"type": "wide_deep"},
    },
    output="score",
    models=(Model("wide_deep", "`wide_deep`"),),
    baselines=CLASSIFIERS,
)

ADS = Task(
    name="ads",
    title="Ads: a click",
    data="19,583 rows of Criteo's Kaggle set",
    split=Sources.ads,
    label="label",
    measures=(measures.AUROC, measures.LOG_LOSS),
    settings={
        "label": {"column": "label"},
        "split": VALIDATE_ON_A_TENTH,
        "features": {"numeric": ["I*"], "categorical": ["C*"]},
        "model": {"type": "wide_deep"},
    },
    output="score",
    models=(Model("wide_deep", "`wide_deep`"),),
    baselines=CLASSIFIERS,
)

LISTS = Task(
    name="lists",
    title="Lists: each user's graded ratings",
    data="ml-100k, with side features",
    split=Sources.lists,
    label="rating",
    measures=(measures.LIST_NDCG,),
    settings={
        "label": {"column": "rating", "group": "userId"},
        "split": VALIDATE_ON_A_TENTH,
        "features": SIDE_FEATURES,
        "model": {"type": "dlrm"},
    },
    output="score",
    models=(
        Model("listnet", "`dlrm`, `listnet`", {"model.loss": "listnet"}),
        Model("bce", "`dlrm`, pointwise `bce`", {"model.loss": "bce"}),
    ),
    baselines=(Baseline("ridge", linear.ridge), Baseline("LambdaRank", trees.lambdarank)),
)

TOPK = Task(
    name="topk",
    title=f"The top {measures.TOP} of all unseen items",
    data="ml-100k, as implicit feedback",
    split=Sources.topk,
    label="movieId",
    measures=(measures.RETRIEVAL_NDCG,),
    settings={"split": VALIDATE_ON_A_TWENTIETH, "features": ID_FEATURES, "model": {**TWO_TOWERS, "loss": "softmax"}},
    output="recommend",
    models=(Model("softmax", "`two_tower`, `softmax`"),),
    baselines=(
        Baseline("implicit ALS", retrieval.implicit_als),
        Baseline("EASE", retrieval.ease),
        Baseline("popularity", retrieval.popularity, uses_seed=False),
    ),
)

TREND = Task(
    name="trend",
    title=f"The top {measures.TOP} for the next day",
    data="KuaiRand-Pure's first clicks",
    split=Sources.trend,
    label="movieId",
    measures=(measures.RETRIEVAL_NDCG,),
    settings={
        "split": {"method": "time", "fractions": [0.9, 0.1, 0]},
        "features": ID_FEATURES,
        "model": {**TWO_TOWERS, "loss": "softmax"},
        "train": {"refit": True},
    },
    output="recommend",
    models=(Model("softmax", "`two_tower` with a trend, refit"),),
    baselines=(Baseline("trending", recent.trending, uses_seed=False), Baseline("ALS with decay", recent.decayed_als)),
)

FORECAST = Task(
    name="forecast",
    title="The next 48 hours",
    data="M4's 414 hourly series",
    split=Sources.forecast,
    label="y",
    measures=(measures.SMAPE, measures.MASE),
    settings={"series": {"frequency": 1, "season": measures.SEASON, "horizon": 48}, "model": {"type": "nhits"}},
    output="forecast",
    models=FORECASTERS,
    baselines=(Baseline("seasonal naive", forecasting.seasonal_naive, uses_seed=False),),
    published={
        "M4's best entry on Hourly": {"sMAPE": 8.91, "MASE": 0.801},
        "M4's winner": {"sMAPE": 9.33, "MASE": 0.893},
    },
    is_slow=True,
)

SALES = Task(
    name="sales",
    title="Quantiles of the next 28 days' sales",
    data="Online Retail's 500 best sellers",
    split=Sources.sales,
    label="units",
    measures=(measures.QUANTILE_LOSS, measures.COVERAGE),
    settings={
        "series": {
            "id": "product",
            "time": "date",
            "target": "units",
            "frequency": "D",
            "season": 7,
            "horizon": 28,
            "gaps": "zero",
            "quantiles": list(measures.QUANTILES.values()),
        },
        "model": {"type": "nhits"},
        "train": {"refit": True},
    },
    output="forecast",
    models=FORECASTERS,
    baselines=(
        Baseline("each weekday's quantiles", forecasting.weekday_quantiles, uses_seed=False),
        Baseline("seasonal naive", forecasting.last_week, uses_seed=False),
    ),
    is_slow=True,
)

TEXT = Task(
    name="text",
    title="Acceptability",
    data="CoLA, tested on GLUE's development set",
    split=Sources.text,
    label="label",
    measures=(measures.MATTHEWS_CORRELATION,),
    settings={
        "label": {"column": "label"},
        "split": VALIDATE_ON_A_TWENTIETH,
        "features": {"text": ["sentence"]},
        "model": {"type": "text_classifier", "pretrained": "google-bert/bert-base-cased"},
    },
    output="score",
    models=(Model("bert", "bert-base-cased"),),
    baselines=(Baseline("tf-idf logistic regression", linear.tfidf_logistic_regression),),
    is_slow=True,
)

TASKS = {task.name: task for task in (LIKES, CLICKS, ADS, LISTS, TOPK, TREND, FORECAST, SALES, TEXT)}
