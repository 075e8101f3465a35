"""A change of an input is noticed, and one that takes the pinned rows away is explained."""

import os
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from rec_spark import Pipeline, RecSparkError
from rec_spark.datasets.inference_inputs import open_input
from rec_spark.lake import own_tables, tables
from rec_spark.sources.downloads import Cache, download
from rec_spark.sources.rejects import digest_of
from tests.configs import context_of, overwrite_delta, ratings_config

HEADER = "userId,movieId,rating\n"
RANKING = {"label": {"column": "label", "group": "qid"}, "features": {"numeric": ["f*"]}, "model": {"type": "dlrm"}}


@pytest.fixture
def url(tmp_path):
    """The address of the file `a.csv` in the test's folder."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}/a.csv"
    server.shutdown()
    server.server_close()


def raw_table(spark, folder):
    return spark.read.format("delta").load(str(folder / "work/movies/tables/raw"))


def test_a_forced_ingest_fetches_a_url_again_and_takes_its_new_column(spark, tmp_path, url):
    pipeline = Pipeline(ratings_config(tmp_path, url))
    (tmp_path / "a.csv").write_text(HEADER + "1,2,3\n")
    pipeline.ingest()
    (tmp_path / "a.csv").write_text("userId,movieId,rating,seen on\n4,5,1,tv\n")

    pipeline.ingest(force=True)

    assert [row[:4] for row in raw_table(spark, tmp_path).collect()] == [("4", "5", 1.0, "tv")]


def test_a_fetch_that_fails_or_brings_the_same_bytes_leaves_the_copy_as_it_was(tmp_path, url):
    (tmp_path / "a.csv").write_text(HEADER)
    copy = download(url, Cache(str(tmp_path / "cache")))
    os.utime(copy, (0, 0))

    download(url, Cache(str(tmp_path / "cache"), refresh=True))
    (tmp_path / "a.csv").unlink()
    with pytest.raises(RecSparkError, match="HTTP 404"):
        download(url, Cache(str(tmp_path / "cache"), refresh=True))

    assert (os.listdir(os.path.dirname(copy)), os.stat(copy).st_mtime) == (["a.csv"], 0)


def test_the_input_of_a_trained_model_is_fetched_each_time(spark, tmp_path, url):
    context = context_of(ratings_config(tmp_path))

    for user in ("1", "2"):
        (tmp_path / "a.csv").write_text(f"{HEADER}{user},2,3\n")
        assert open_input(context, url, []).frame.collect()[0].userId == user


def test_an_edited_file_of_group_sizes_is_ingested(spark, tmp_path):
    (tmp_path / "rank.svm").write_text("1 1:1\n0 1:2\n1 1:3\n")
    pipeline = Pipeline(ratings_config(tmp_path, tmp_path / "rank.svm", **RANKING))

    for sizes in ("1\n2\n", "2\n1\n"):
        (tmp_path / "rank.svm.query").write_text(sizes)
        pipeline.ingest()

    assert [row.qid for row in raw_table(spark, tmp_path).orderBy("f1").collect()] == [
        f"rank.svm-{query}" for query in (1, 1, 2)
    ]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("'x' AS a, string(NULL) AS b", "string(NULL) AS a, 'x' AS b"),
        ("array('a, b') AS a", "array('a', 'b') AS a"),
        ("array('null', NULL) AS a", "array(NULL, 'null') AS a"),
        ("named_struct('x', 1, 'y', int(NULL)) AS a", "named_struct('x', int(NULL), 'y', 1) AS a"),
        ("map('k', timestamp_micros(1)) AS a", "map('k', timestamp_micros(2)) AS a"),
    ],
)
def test_frames_that_differ_have_different_digests(spark, before, after):
    frames = [spark.sql(f"SELECT {values}") for values in (before, before, after)]

    first, same, other = (digest_of(frame) for frame in frames)

    assert first == same != other


@pytest.mark.slow
def test_a_pinned_version_that_was_vacuumed_or_removed_gets_the_remedy(spark, tmp_path):
    source = str(tmp_path / "ratings")
    rows = spark.range(200).selectExpr("id % 10 AS userId", "id % 7 AS movieId", "id % 5 AS rating")
    pinned = overwrite_delta(rows, source)
    pipeline = Pipeline(ratings_config(tmp_path, source))
    pipeline.ingest()
    overwrite_delta(rows, source)
    own_tables.vacuum(spark, source, keep=1, needed=())

    with pytest.raises(RecSparkError, match=r"^[^\n]*Run `rec-spark ingest`[^\n]*$"):
        pipeline.prepare()
    with pytest.raises(RecSparkError, match=r"^The file \S*/ratings/part-\S* is gone.*no data.version"):
        Pipeline(ratings_config(tmp_path, source, data={"version": 0})).ingest()
    pipeline.ingest()
    pipeline.prepare()

    later = pinned.model_copy(update={"version": 99})
    dropped = tables.Snapshot(location="default.dropped", version=0, in_catalog=True)
    for snapshot in (later, dropped):
        with pytest.raises(RecSparkError, match=r"of the Delta table \S* is gone. Run `rec-spark ingest`"):
            snapshot.read(spark)
    shutil.rmtree(source)
    with pytest.raises(RecSparkError, match=r"Version 0 of the Delta table \S*/ratings is gone"):
        pinned.read(spark)
