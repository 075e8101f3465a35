"""Lists of items in cells become rows, and `init` writes configs for them and for returns."""

import json
import re

import pandas as pd
import pyarrow as pa
import pytest
import yaml

from rec_spark import RecSparkError
from rec_spark.cli import main
from rec_spark.datasets.event_rows import as_rows_to_score
from rec_spark.datasets.inference_inputs import open_input
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.lake.columns import column
from rec_spark.sources.cell_lists import separator_of
from rec_spark.stages.ingest import ingest
from tests.configs import context_of, sequence_config, sequences_of

LAST = {"method": "last_n", "validation": 0}
TOWERS = {
    "features": {"categorical": ["user", "item"]},
    "model": {"type": "two_tower", "query": ["user"], "candidate": ["item"]},
}


@pytest.fixture
def here(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def ingested_rows(settings, *names):
    context = context_of(settings)
    rows = IngestedTables(context, ingest(context)).rows().select(*(column(name).cast("string") for name in names))
    return sorted(" ".join(map(str, row)) for row in rows.collect())


def initialized(folder, source, *options):
    assert main(["init", source, "--output", "conf.yaml", *options]) == 0
    return yaml.safe_load((folder / "conf.yaml").read_text())


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["3 1 2", "7"], " "),
        (["p3, p1", "p7, p8, p9", None], ","),
        (["a1;a2;a3;a4", "a5;a6;a7;a8"], ";"),
        (["['milk', 'tea']", "[]"], "["),
        (["Toy Story 2", "Apollo 13", "Up"], None),
        (["shop1|sku7", "shop2|sku9"], None),
    ],
)
def test_text_is_a_list_if_it_has_brackets_or_a_varying_number_of_ids(cells, separator):
    assert separator_of(pa.array(cells)) == separator


@pytest.mark.parametrize(
    "cells", [["z9  a1 m5", "b2 a1"], ['["z9", "a1", "m5"]', "['b2' 'a1']"], [["z9", "a1", "m5"], ["b2", "a1"]]]
)
def test_a_list_is_its_sessions_events_in_order(spark, tmp_path, cells):
    pd.DataFrame({"user": [1, 2], "item": cells, "timestamp": 10**9}).to_parquet(tmp_path / "rows.parquet")

    sequences = sequences_of(sequence_config(tmp_path, data={"source": str(tmp_path / "rows.parquet")}, split=LAST))

    assert sequences == {"1": (["z9", "a1", "m5"], "ttT"), "2": (["b2", "a1"], "tT")}


def test_the_advice_on_a_history_of_a_multi_hot_feature_reads_the_lists(spark, tmp_path):
    (tmp_path / "rows.csv").write_text("user,item\n1,tea|jam\n2,jam|tea|egg\n")
    settings = sequence_config(tmp_path, split=LAST)
    as_multi_hot = {"multi_hot": ["item"], "history": settings["features"]["history"]}

    with pytest.raises(RecSparkError, match=r"Name it in features\.categorical"):
        context_of(settings | {"features": as_multi_hot})

    assert sequences_of(settings)["2"] == (["jam", "tea", "egg"], "ttT")


def test_a_tables_lists_of_records_give_each_event_its_own_time_and_fields(spark, tmp_path):
    events = [("b", 10**9 + 1, "buy"), ("x", 10**9 + 2, "view"), ("a", 10**9, "buy")]
    table = spark.createDataFrame([(1, events)], "user int, events array<struct<aid string, ts long, type string>>")
    table.write.format("delta").save(str(tmp_path / "table"))
    data = {"source": str(tmp_path / "table"), "time": "events.ts", "where": "events.type = 'buy'"}
    features = {"categorical": ["events.aid"], "history": {"column": "events.aid", "by": "user"}}

    assert sequences_of(sequence_config(tmp_path, data=data, features=features, split=LAST)) == {
        "1": (["a", "b"], "tT")
    }


def test_a_row_with_too_few_times_or_with_none_is_rejected_once(spark, tmp_path):
    rows = [{"item": [1, 2], "ts": [5, 6]}, {"item": [3, 4, 5], "ts": [5, 6]}, {"item": [], "ts": []}]
    (tmp_path / "rows.json").write_text("\n".join(json.dumps(row | {"user": 1}) for row in rows))
    settings = sequence_config(tmp_path, data={"source": str(tmp_path / "rows.json"), "time": "ts"})

    with pytest.raises(
        RecSparkError, match=r"2 of the 4 rows .* ts (does not have one value for each of item|is empty)"
    ):
        ingest(context_of(settings))


def test_the_separator_decides_where_words_could_be_a_list_or_one_item(spark, tmp_path):
    (tmp_path / "rows.csv").write_text("user,item\n1,tea milk\n1,jam\n")

    for separator, items in ((None, ["tea milk", "jam"]), (" ", ["tea", "milk", "jam"])):
        assert sequences_of(sequence_config(tmp_path, data={"list_separator": separator}, split=LAST))["1"][0] == items

    (tmp_path / "rows.csv").write_text("user,item\n1,a1 b2\n1,c3\n")
    assert ingested_rows(sequence_config(tmp_path, data={"list_separator": ""}, **TOWERS), "item") == ["a1 b2", "c3"]


@pytest.mark.parametrize(
    ("columns", "group"),
    [
        ({"impression_id": [1, 2], "shown": ["n-1-0 n2-1 n3-0", "n2-0 n4-1"]}, "impression_id"),
        ({"shown": [["n-1:0", "n2:1", "n3:0"], ["n2:0", "n4:1"]]}, "shown_row"),
        ({"qid": [1, 2], "shown": ["n-1|n2|n3", "n2|n4"], "clicks": ["0|1|0", "0|1"]}, "qid"),
        ({"qid": [1, 2], "shown": [["n-1", "n2", "n3"], ["n2", "n4"]], "clicked": [["n2"], ["n4"]]}, "qid"),
    ],
    ids=["suffixes", "an array with no group", "a list of labels", "a list of the clicked"],
)
def test_init_makes_impressions_rows_with_an_item_a_label_and_a_group(here, columns, group):
    pd.DataFrame(columns | {"user": ["u1", "u2"], "history": ["n7 n8 n9", "n7"]}).to_parquet("rows.parquet")

    settings = initialized(here, "rows.parquet")

    assert settings["label"]["group"] == group
    assert settings["features"] == {
        "categorical": ["user", "shown"],
        "multi_hot": [{"column": "history", "separator": " "}],
    }
    rows = ingested_rows(settings, group, "shown", settings["label"]["column"])
    assert rows == ["1 n-1 0.0", "1 n2 1.0", "1 n3 0.0", "2 n2 0.0", "2 n4 1.0"]
    context = context_of(settings)
    to_score = as_rows_to_score(open_input(context, "rows.parquet", []), context.config, "shown", group=group).frame
    assert sorted(row.shown for row in to_score.collect()) == ["n-1", "n2", "n2", "n3", "n4"]


def test_impressions_are_not_all_taken_for_positives_and_the_advice_keeps_the_clicks(spark, tmp_path):
    (tmp_path / "rows.csv").write_text("user,item\n1,n1-0 n2-1 n3-0\n2,n2-0 n4-1\n")
    settings = sequence_config(tmp_path, **TOWERS)

    with pytest.raises(RecSparkError, match="each end in a label") as refusal:
        ingest(context_of(settings))

    settings["data"]["where"] = re.search('`data.where: "(.*)"`', str(refusal.value))[1]
    assert ingested_rows(settings, "user", "item") == ["1 n2", "2 n4"]


def test_init_gives_sequences_with_no_id_and_no_time_a_sequence_model(here):
    pd.DataFrame({"items": [[3, 1, 2], [9, 8]], "device": ["phone", "desk"]}).to_parquet("rows.parquet")

    settings = initialized(here, "rows.parquet")

    assert settings["model"] == {"type": "sasrec"}
    assert sequences_of(settings) == {"1": ([3, 1, 2], "tvT"), "2": ([9, 8], "tT")}


@pytest.mark.parametrize(("name", "quantities"), [("quantity", (2, -2, 1)), ("Order Qty", (0.5, -0.5, 1))])
def test_returns_are_left_out_by_init_and_by_the_advice_on_a_negative_weight(here, name, quantities):
    pd.DataFrame({"user": [1, 1, 2], "item": ["a", "a", "b"], name: quantities}).to_csv("rows.csv", index=False)
    settings = sequence_config(here, label={"weight": name}, **TOWERS)

    with pytest.raises(RecSparkError, match="is negative") as refusal:
        ingest(context_of(settings))

    settings["data"]["where"] = yaml.safe_load(re.search(r'data\.where: (.*? 0"?)', str(refusal.value))[1])
    drafted = initialized(here, "rows.csv")
    assert ingested_rows(settings, "user", "item") == ingested_rows(drafted, "user", "item") == ["1 a", "2 b"]
    assert "repeats" not in drafted["data"]
