"""The tasks of the table. Our models have their default settings, apart from the keys that are given here."""

from benchmarks.quality import measures
from benchmarks.quality.baselines import forecasting, linear, new_items, next_item, recent, retrieval, shop, trees
from benchmarks.quality.splits import SHOP_HORIZON_DAYS, Sources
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
AUTO = Model("auto", "`auto`", {"model.type": "auto"})
AUTO_LISTS = {**TWO_TOWERS, "type": "auto"}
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
        AUTO,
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
    models=(
        AUTO,
        Model("wide_deep", "`wide_deep`"),
    ),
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
    models=(
        AUTO,
        Model("wide_deep", "`wide_deep`"),
    ),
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
    models=(
        AUTO,
        Model("softmax", "`two_tower`, `softmax`"),
    ),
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
    models=(
        AUTO,
        Model("softmax", "`two_tower` with a trend, refit"),
    ),
    baselines=(
        Baseline("trending", recent.trending, uses_seed=False),
        Baseline("ALS with decay", recent.decayed_als),
        Baseline("ALS with a trend", recent.als_with_trend),
    ),
)

NEXT = Task(
    name="next",
    title="Each user's last film, among all unseen films",
    data="ml-1m",
    split=Sources.next_item,
    label="movieId",
    measures=(measures.RETRIEVAL_NDCG,),
    settings={
        "split": {"method": "last_n", "by": "userId", "validation": 1, "test": 0},
        "features": {"categorical": ["movieId"], "history": {"column": "movieId", "by": "userId", "length": 200}},
        "model": {"type": "hstu"},
    },
    output="recommend",
    models=(Model("hstu", "`hstu`"), Model("sasrec", "`sasrec`, refit", {"model.type": "sasrec", "train.refit": True})),
    baselines=(Baseline("what follows the last item", next_item.after_last_item, uses_seed=False),),
    published={
        "SASRec with the full softmax": {measures.RETRIEVAL_NDCG.name: 0.182},
        "HSTU": {measures.RETRIEVAL_NDCG.name: 0.172},
        "SASRec": {measures.RETRIEVAL_NDCG.name: 0.160},
    },
    is_slow=True,
)

_SHOP_SETTINGS = {
    "data": {"repeats": True},
    "split": {"method": "time", "validation": f"{SHOP_HORIZON_DAYS}d", "test": "0d"},
    "features": ID_FEATURES,
    "model": AUTO_LISTS,
    "serving": {"every": f"{SHOP_HORIZON_DAYS}d"},
}
_TWO_STAGES = {
    "candidates": {
        "query": "userId",
        "item": "movieId",
        "horizon": f"{SHOP_HORIZON_DAYS}d",
        "from": ["repeats", "trending", "two_tower"],
    },
    "features": {**ID_FEATURES, "numeric": ["price"], "counts": [["userId", "movieId"], "userId", "movieId"]},
    "model": {"type": "dcn"},
}

SHOP = Task(
    name="shop",
    title="A customer's next four weeks, repeats included",
    data="Online Retail",
    split=Sources.shop,
    items=Sources.products,
    label="movieId",
    measures=(measures.RETRIEVAL_NDCG,),
    settings=_SHOP_SETTINGS
    | {"features": {**ID_FEATURES, "numeric": ["price"]}, "model": {**AUTO_LISTS, "candidate": ["movieId", "price"]}},
    output="recommend",
    models=(AUTO, Model("two_stages", "two stages, refit", _TWO_STAGES)),
    baselines=(
        Baseline("such candidates with LightGBM", shop.candidates_and_trees),
        Baseline("buy it again", shop.buy_it_again),
        Baseline("ALS with decay", shop.als_with_repeats),
    ),
    is_slow=True,
)

AUDIENCE = Task(
    name="audience",
    title="Who buys each of 500 products in the next four weeks",
    data="Online Retail",
    split=Sources.audience,
    label="userId",
    measures=(measures.AUDIENCE_NDCG,),
    settings=_SHOP_SETTINGS,
    output="audience",
    models=(AUTO,),
    baselines=(Baseline("the product's own buyers, with decay", shop.own_buyers),),
    is_slow=True,
)

BASKET = Task(
    name="basket",
    title="The rest of an anonymous basket",
    data="Online Retail",
    split=Sources.baskets,
    label="movieId",
    measures=(measures.BASKET_NDCG,),
    settings=_SHOP_SETTINGS | {"data": {"repeats": True, "basket": "basketId"}},
    output="complete",
    models=(AUTO,),
    baselines=(Baseline("EASE with decay", shop.ease_of_baskets),),
    is_slow=True,
)

KINDS = Task(
    name="kinds",
    title="The likes of the next three days",
    data="KuaiRand-Pure's clicks, long views and likes",
    split=Sources.kinds,
    label="movieId",
    measures=(measures.RETRIEVAL_NDCG,),
    settings={
        "split": {"method": "time", "validation": "3d", "test": "0d"},
        "features": ID_FEATURES,
        "model": {**AUTO_LISTS, "members": ["trending", "neighbours", "ease"]},
        "serving": {"every": "3d"},
    },
    output="recommend",
    models=(
        Model(
            "kinds",
            "a blend of simple models, with `data.events`",
            {
                "data.events": {"column": "event", "target": "like"},
                "model.members": ["trending", "repeats", "neighbours", "ease"],
            },
        ),
        Model("only_likes", "on the likes alone", {"data.where": "event = 'like'"}),
        Model("all_alike", "with all kinds alike"),
    ),
    baselines=(Baseline("trending likes", recent.trending_likes),),
    is_slow=True,
)

NEW_ITEMS = Task(
    name="new_items",
    title="New products, by their descriptions",
    data="Online Retail",
    split=Sources.new_items,
    items=Sources.old_and_new_products,
    label="movieId",
    measures=(measures.RETRIEVAL_NDCG,),
    settings={
        "split": VALIDATE_ON_A_TWENTIETH,
        "features": {**ID_FEATURES, "text": ["description"]},
        "model": {**TWO_TOWERS, "candidate": ["movieId", "description"]},
    },
    output="recommend",
    models=(
        AUTO,
        Model("words", "`two_tower` with words"),
        Model(
            "encoder",
            "with all-MiniLM-L6-v2, frozen",
            {"features.text": [{"column": "description", "pretrained": "sentence-transformers/all-MiniLM-L6-v2"}]},
        ),
    ),
    baselines=(
        Baseline("tf-idf neighbours", new_items.tfidf_neighbours, reads_items=True),
        Baseline("a random order", new_items.random_order, reads_items=True),
    ),
    is_slow=True,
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
    models=(AUTO, *FORECASTERS),
    baselines=(
        Baseline("each weekday's quantiles, tuned", forecasting.tuned_weekday_quantiles, uses_seed=False),
        Baseline("each weekday's quantiles over 13 weeks", forecasting.weekday_quantiles, uses_seed=False),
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

_TASKS = (LIKES, CLICKS, ADS, LISTS, TOPK, TREND, NEXT, SHOP, AUDIENCE, BASKET, KINDS, NEW_ITEMS, FORECAST, SALES, TEXT)
TASKS = {task.name: task for task in _TASKS}
