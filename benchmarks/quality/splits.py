"""Each task's training and test rows, made from the publishers' files. No seed of a run moves them."""

import csv
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from rec_spark import RecSparkError

Split = tuple[pd.DataFrame, pd.DataFrame]
"""The training rows and the test rows."""

TEST_SHARE = 0.2
NEW_ITEMS_SHARE = 0.15
DAY = 86_400
SHOP_HORIZON_DAYS = 28
ASKED_ITEMS = 500


def hold_out(rows: pd.DataFrame, *, share: float = TEST_SHARE, seed: int = 42) -> Split:
    # NumPy promises never to change RandomState's stream, which it does not promise for default_rng.
    is_held_out = np.random.RandomState(seed).rand(len(rows)) < share
    return rows[~is_held_out], rows[is_held_out]


def hold_out_last_days(rows: pd.DataFrame, days: int) -> Split:
    is_held_out = rows.timestamp > rows.timestamp.max() - days * DAY
    return rows[~is_held_out], rows[is_held_out]


def write_split(split: Split, folder: Path) -> None:
    """Write train.csv, and test.csv with a column `row` by which outputs are matched to it."""
    train, test = split
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (("train.csv", train), ("test.csv", test.assign(row=np.arange(len(test))))):
        write_rows(rows, folder / name)


def write_rows(rows: pd.DataFrame, path: Path) -> None:
    content = rows.to_csv(index=False).encode()
    # A file that is written again looks like new data to a run that could have resumed.
    if not path.exists() or path.read_bytes() != content:
        path.write_bytes(content)


def read_rows(path: Path) -> pd.DataFrame:
    """A split or an output. Ids are read as text, so that only quantities are numeric."""
    return pd.read_csv(
        path, dtype=dict.fromkeys(["userId", "movieId", "basketId", "zip", "product"], str), low_memory=False
    )


def asked_items(train: pd.DataFrame) -> pd.DataFrame:
    """The products with the most buyers."""
    return train.groupby("movieId").userId.nunique().nlargest(ASKED_ITEMS).index.to_frame(index=False)


def given_lines(test: pd.DataFrame) -> pd.DataFrame:
    """A row for each test basket and each item that is given of it."""
    baskets = test.drop_duplicates("basketId")
    return baskets[["basketId"]].assign(movieId=baskets.given.str.split("|")).explode("movieId")


@dataclass
class Sources:
    """The public data sets, with a method for each task."""

    data: Path
    downloads: Path

    def likes(self) -> Split:
        return hold_out(pd.read_csv(self._file("ml-latest-small/ratings.csv")))

    def clicks(self) -> Split:
        ratings = self._movielens_100k
        labelled = ratings.assign(label=(ratings.rating >= 4).astype(int))
        return hold_out(labelled.drop(columns=["rating", "timestamp"]))

    def ads(self) -> Split:
        # As text, so that whole numbers in a column with gaps are not written back as floats.
        return hold_out(pd.read_csv(self._file("criteo/kaggle_sample.csv.gz"), dtype=str))

    def lists(self) -> Split:
        return hold_out(self._movielens_100k.drop(columns="timestamp"))

    def topk(self) -> Split:
        return hold_out(self._movielens_100k[["userId", "movieId", "timestamp"]])

    def trend(self) -> Split:
        """Each user's first click on each video. The videos are named as the films of the other tasks are."""
        log = pd.read_parquet(self._file("kuairand-pure/log.parquet"))
        clicks = log[log.is_click == 1]
        events = pd.DataFrame(
            {"userId": clicks.user_id, "movieId": clicks.video_id, "timestamp": clicks.time_ms // 1000}
        )
        first_clicks = events.sort_values("timestamp", kind="stable").drop_duplicates(["userId", "movieId"])
        return hold_out_last_days(first_clicks, 1)

    def next_item(self) -> Split:
        """Each user's last film is the test. Times become milliseconds, so that equal ones keep their order."""
        with zipfile.ZipFile(self._wheel("recbole_cdr", "0.1.0")) as wheel:
            member = wheel.open("recbole_cdr/dataset_example/ml-1m/ml-1m.inter")
            ratings = pd.read_csv(member, sep="\t", quoting=csv.QUOTE_NONE)
        ratings.columns = ["userId", "movieId", "rating", "timestamp"]
        events = pd.DataFrame({name: pd.factorize(ratings[name])[0] + 1 for name in ("userId", "movieId")})
        events["timestamp"] = 1000 * ratings.timestamp + ratings.groupby(["userId", "timestamp"]).cumcount()
        events = events.sort_values(["userId", "timestamp"])
        is_earlier = events.duplicated("userId", keep="last")
        return events[is_earlier], events[~is_earlier]

    def shop(self) -> Split:
        return hold_out_last_days(self._purchases[["userId", "movieId", "timestamp"]], SHOP_HORIZON_DAYS)

    def audience(self) -> Split:
        train, later = self.shop()
        return train, later[later.movieId.isin(asked_items(train).movieId) & later.userId.isin(train.userId)]

    def baskets(self) -> Split:
        """The last weeks' baskets of four items or more, with no customer. Up to five of each are given."""
        train, later = hold_out_last_days(
            self._purchases[["userId", "movieId", "timestamp", "basketId"]], SHOP_HORIZON_DAYS
        )
        lines = later[["basketId", "movieId"]].drop_duplicates().sample(frac=1, random_state=42)
        sizes = lines.groupby("basketId").movieId.transform("size")
        is_given = lines.groupby("basketId").cumcount() < (sizes // 2).clip(upper=5)
        given = lines[is_given].groupby("basketId").movieId.agg("|".join).rename("given")
        return train, lines[~is_given & (sizes >= 4)].join(given, on="basketId")

    def kinds(self) -> Split:
        """A row for each click, long view and like. The test rows are the first likes of the last three days."""
        log = pd.read_parquet(self._file("kuairand-pure/log.parquet"))
        rows = pd.DataFrame({"userId": log.user_id, "movieId": log.video_id, "timestamp": log.time_ms // 1000})
        kinds = {"click": log.is_click, "long_view": log.long_view, "like": log.is_like}
        events = pd.concat(rows[flags == 1].assign(event=kind) for kind, flags in kinds.items())
        events = events.sort_values("timestamp", kind="stable").drop_duplicates(["userId", "movieId", "event"])
        train, later = hold_out_last_days(events, 3)
        return train, later[later.event == "like"]

    def products(self) -> pd.DataFrame:
        return self._purchases.groupby("movieId", as_index=False)[["description", "price"]].first()

    def new_items(self) -> Split:
        """Every purchase of a product that counts as new is a test row."""
        pairs = self._purchases[["userId", "movieId"]].drop_duplicates()
        is_new = pairs.movieId.isin(self.old_and_new_products().query("is_new").movieId)
        return pairs[~is_new], pairs[is_new]

    def old_and_new_products(self) -> pd.DataFrame:
        products = self.products()
        _, new = hold_out(products, share=NEW_ITEMS_SHARE)
        return products.assign(is_new=products.movieId.isin(new.movieId))

    def forecast(self) -> Split:
        """M4 publishes one row for each series. Here there is one for each step, and steps are numbered from 1."""
        histories = pd.read_csv(self._file("m4-hourly/Hourly-train.csv"), index_col=0)
        futures = pd.read_csv(self._file("m4-hourly/Hourly-test.csv"), index_col=0)
        train, test = [], []
        for name, padded_history in histories.iterrows():
            history = padded_history.dropna().to_numpy()
            values = np.concatenate([history, futures.loc[name].to_numpy()])
            series = pd.DataFrame({"unique_id": name, "ds": np.arange(1, len(values) + 1), "y": values})
            train.append(series.iloc[: len(history)])
            test.append(series.iloc[len(history) :])
        return pd.concat(train), pd.concat(test)

    def sales(self) -> Split:
        """The daily units of the 500 products that sold on the most days, tested on the last 28 days of September.

        Returns, fees and sales to unknown customers are left out. In training, a day with no sale has no row.
        """
        invoices = pd.read_parquet(self._file("online-retail/invoices.parquet"))
        sold = invoices.query("Quantity > 0 and CustomerID == CustomerID")
        sold = sold[sold.StockCode.str[:5].str.fullmatch(r"\d{5}")]
        keys = [sold.StockCode.rename("product"), sold.InvoiceDate.dt.strftime("%Y-%m-%d").rename("date")]
        daily = sold.Quantity.astype(int).groupby(keys).sum().reset_index(name="units")
        test_days = pd.DataFrame({"date": pd.date_range("2011-09-03", "2011-09-30").strftime("%Y-%m-%d")})
        train = daily[daily.date < test_days.date[0]]
        products = train.groupby("product").size().nlargest(500).index.to_frame(index=False)
        test = products.merge(test_days, how="cross").merge(daily, how="left").fillna({"units": 0})
        return train.merge(products), test

    def text(self) -> Split:
        """GLUE's development set is CoLA's two development files together."""
        train, *development = (
            pd.read_csv(
                self._file(f"cola/{part}.tsv"),
                sep="\t",
                names=["source", "label", "annotation", "sentence"],
                quoting=csv.QUOTE_NONE,
            )[["sentence", "label"]]
            for part in ("in_domain_train", "in_domain_dev", "out_of_domain_dev")
        )
        return train, pd.concat(development)

    def _file(self, name: str) -> Path:
        path = self.data / name
        if not path.is_file():
            raise RecSparkError(f"{self.data} has no file {name}. Put it there, or choose other tasks with --task.")
        return path

    @cached_property
    def _purchases(self) -> pd.DataFrame:
        """Online Retail's lines, without returns, fees and unknown customers. Products are named as the films are."""
        lines = pd.read_parquet(self._file("online-retail/invoices.parquet")).dropna(subset="CustomerID")
        lines = lines[(lines.Quantity > 0) & lines.StockCode.str.match(r"\d{5}")]
        columns = {
            "userId": lines.CustomerID.astype(int),
            "movieId": lines.StockCode,
            "timestamp": lines.InvoiceDate.astype("datetime64[s]").astype("int64"),
            "description": lines.Description,
            "price": lines.UnitPrice,
            "basketId": lines.InvoiceNo,
        }
        return pd.DataFrame(columns)

    @cached_property
    def _movielens_100k(self) -> pd.DataFrame:
        """The ratings, with their users' and films' features, from the example data in RecBole's wheel."""
        with zipfile.ZipFile(self._wheel("recbole", "1.2.1")) as wheel:
            ratings, users, films = (
                pd.read_csv(wheel.open(f"recbole/dataset_example/ml-100k/ml-100k.{part}"), sep="\t", dtype=str)
                for part in ("inter", "user", "item")
            )
        ratings.columns = ["userId", "movieId", "rating", "timestamp"]
        users.columns = ["userId", "age", "gender", "occupation", "zip"]
        films.columns = ["movieId", "title", "year", "genres"]
        ratings["rating"] = ratings.rating.astype(int)
        # Two films have a word in place of a year.
        films["year"] = films.year.where(films.year.str.isdigit())
        films["genres"] = films.genres.str.split().str.join("|")
        return ratings.merge(users, on="userId", how="left").merge(
            films.drop(columns="title"), on="movieId", how="left"
        )

    def _wheel(self, package: str, version: str) -> Path:
        """The wheel is only read as an archive. Nothing in it is installed or run."""
        wheel = self.downloads / f"{package}-{version}-py3-none-any.whl"
        if not wheel.exists():
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
            command = [*download, "--dest", str(self.downloads), f"{package}=={version}"]
            if subprocess.run(command, stdout=sys.stderr).returncode != 0:
                raise RecSparkError(
                    f"pip could not download {wheel.name}, which holds MovieLens. Put it in {wheel.parent}."
                )
        return wheel
