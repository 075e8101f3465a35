"""Where results may be written, and that what is written reads back as it was."""

import csv
import os
import shutil

import pandas as pd
import pytest

from rec_spark import Pipeline, RecSparkError
from rec_spark.cli import main
from rec_spark.config.columns import RequiredColumn
from rec_spark.datasets.inference_inputs import open_input
from rec_spark.lake import tables
from rec_spark.sources.destination import Destination
from tests.configs import context_of, ratings_config

PAIRS = "userId,movieId\n1,2\n"
# With no model, an output that is allowed gets as far as this message.
ALLOWED = "has no finished run"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with sources, links to them, and another pipeline in the workspace."""
    monkeypatch.chdir(tmp_path)
    for name in ("data/a.csv", "held.csv", "films.csv", "in.csv", "elsewhere/b.csv", "work/other/ingest.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(PAIRS)
    for table in ("events", "work/other/tables/raw"):
        (tmp_path / table / "_delta_log").mkdir(parents=True)
    os.symlink("data", "link")
    os.symlink("in.csv", "alias.csv")
    os.symlink("../elsewhere/b.csv", "data/b.csv")
    return tmp_path


def score_to(folder, output, source, rows="in.csv", **options):
    data = {"test": "held.csv", "joins": [{"source": "films.csv", "key": "movieId"}]}
    Pipeline(ratings_config(folder, source, data=data), **options).score(rows, output, checkpoint="best")


@pytest.mark.parametrize(
    ("source", "output", "harmed"),
    [
        ("data/a.csv", "data/a.csv", "data.source"),
        ("data/a.csv", "file://{folder}/elsewhere/../data/a.csv", "data.source"),
        ("link/a.csv", "data/a.csv", "data.source"),
        ("data/", "link/new.csv", "data.source"),
        ("data", "data/deep/scores", "data.source"),
        ("data", "elsewhere/b.csv", "data.source"),
        ("link/*.csv", "data/new.csv", "data.source"),
        ("data/*.csv", "elsewhere/b.csv", "data.source"),
        ("data/day_*", "data/day_9/new.csv", "data.source"),
        ("data/**/*.parquet", "data/deep/scores", "data.source"),
        ("events", "{folder}/events/", "data.source"),
        ("events", "events/scores.csv", "data.source"),
        ("data", "./held.csv", "data.test"),
        ("data", "films.csv", "a source of data.joins"),
        ("data", "in.csv", "--input"),
        ("data", "alias.csv", "--input"),
        ("data", "work/movies/tables/raw", "the workspace's own movies/tables"),
        ("data", "work/movies", "the workspace's own movies/"),
        ("data", "work/other/tables/raw/", "the workspace's own other/tables"),
        ("data", "work/other/runs/scores.csv", "the workspace's own other/runs"),
        ("data", "work/_downloads/0/a.csv", "the workspace's own _downloads"),
    ],
)
def test_an_output_that_would_change_what_is_read_is_refused_before_any_work(project, source, output, harmed):
    with pytest.raises(RecSparkError, match=f"would change {harmed}"):
        score_to(project, output.format(folder=project), source)


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("data/a.csv", "data/scores.csv"),
        ("data", "data2/scores.csv"),
        ("data/day_*.csv", "data/scores.csv"),
        ("data/*.csv", "data/deep/scores.csv"),
        ("data/*.csv", "data/scores"),
        ("data", "work/scores.csv"),
        ("data", "work/movies/scores"),
        ("data", "work/other/scores.csv"),
        ("data", "work/results/tables/scores"),
    ],
)
def test_a_harmless_output_is_allowed(project, source, output):
    with pytest.raises(RecSparkError, match=ALLOWED):
        score_to(project, output, source)


def test_the_config_file_is_not_overwritten(movies, tmp_path, capsys):
    conf = shutil.copy(movies.conf, tmp_path / "events.csv")

    assert main(["recommend", str(conf), "--output", str(conf)]) == 1

    assert "would change the config file" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["queries", "candidates"])
def test_recommend_does_not_overwrite_its_inputs(movies, tmp_path, option):
    (tmp_path / "in.csv").write_text(PAIRS)

    with pytest.raises(RecSparkError, match=f"would change --{option}"):
        movies.pipeline.recommend(tmp_path / "in.csv", **{option: tmp_path / "in.csv"})

    assert (tmp_path / "in.csv").read_text() == PAIRS


def test_a_table_is_known_by_any_name_by_its_path_and_through_a_view_or_a_frame(spark, project):
    path = project / "100% of clicks"
    spark.range(2).write.format("delta").option("path", str(path)).saveAsTable("default.guarded")
    spark.sql("CREATE VIEW default.guarded_view AS SELECT * FROM default.guarded")
    frame = spark.read.format("delta").load(str(path)).where("id >= 0")
    cases = [
        ("default.guarded", "Spark_Catalog.DEFAULT.`Guarded`", {}),
        ("default.guarded", path, {}),
        (path, "default.guarded", {}),
        (path, f"delta.`{path}`", {}),
        ("default.guarded_view", "default.guarded", {}),
        ("default.not_made_yet", "DEFAULT.not_made_yet", {}),
        ("data", "default.guarded", {"rows": frame}),
    ]

    for source, output, options in cases:
        with pytest.raises(RecSparkError, match="would change"):
            score_to(project, output, source, **options)
    with pytest.raises(RecSparkError, match="would change the pipeline's source"):
        Pipeline(ratings_config(project), source=frame).vectors("query", path)
    for source in ("default.guarded", "unreachable.sales.clicks"):
        with pytest.raises(RecSparkError, match=ALLOWED):
            score_to(project, "default.guarded_scores", source)


def test_ids_like_formulas_stay_text_in_a_csv_and_are_read_back_as_they_were(spark, tmp_path):
    glob_escaped = {"-v1": "'-v1", "@name": "'@name", "=x": "'=x", "+1a": "'+1a", "'=x": "''=x", "''@": "'''@"}
    cells = glob_escaped | {plain: plain for plain in ("'tis", "'", "-5", "'-5", "a=b")}
    frame = spark.createDataFrame([(text, "1") for text in cells], "`@id` string, model_version string")
    path = str(tmp_path / "best.csv")

    Destination(path).write(frame, scratch=str(tmp_path / "scratch"))

    with open(path) as file:
        assert [row[0] for row in csv.reader(file)] == ["'@id", *cells.values()]
    source = open_input(context_of(ratings_config(tmp_path)), path, [RequiredColumn("@id", "id", "The model")])
    assert [row["@id"] for row in source.frame.collect()] == list(cells)


@pytest.mark.parametrize(("header", "source"), [("userId,note", "other.csv"), ("userId,model_version", "in.csv")])
def test_an_apostrophe_in_a_users_own_file_or_in_a_source_is_part_of_the_id(spark, tmp_path, header, source):
    (tmp_path / "in.csv").write_text(f"{header}\n'-v1,1\n")
    context = context_of(ratings_config(tmp_path, tmp_path / source))

    opened = open_input(context, str(tmp_path / "in.csv"), [RequiredColumn("userId", "id", "The model")])

    assert opened.frame.collect()[0].userId == "'-v1"


def test_an_id_like_a_formula_survives_recommend_to_csv_and_then_score(movies, tmp_path):
    users = ["-v1", "'-v1", "@name"]

    movies.pipeline.recommend(tmp_path / "best.csv", top=1, queries=pd.DataFrame({"userId": users}))

    scored = movies.pipeline.score(tmp_path / "best.csv", column="second")
    assert sorted(row.userId for row in scored.collect()) == sorted(users)


@pytest.mark.parametrize("in_catalog", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("partition", [None, "day=2"])
def test_an_output_table_can_gain_a_column_with_a_space_and_its_first_version_stays(
    spark, tmp_path, in_catalog, partition
):
    name = f"default.gains_{bool(partition)}" if in_catalog else str(tmp_path / "scores")
    plain = spark.sql("SELECT 1 AS id")
    Destination(name, partition and "day=1").write(plain, scratch="")
    first = tables.latest(spark, name, in_catalog=in_catalog)

    def rows():
        return sorted(map(tuple, tables.latest(spark, name, in_catalog=in_catalog).read(spark).collect()))

    Destination(name, partition).write(spark.sql("SELECT 2 AS id, 'x' AS `size (cm)`"), scratch="")
    assert rows() == ([(1, "1", None), (2, "2", "x")] if partition else [(2, "x")])
    assert [row.id for row in first.read(spark).collect()] == [1]

    Destination(name, partition).write(plain, scratch="")
    assert rows() == ([(1, "1", None), (1, "2", None)] if partition else [(1,)])
