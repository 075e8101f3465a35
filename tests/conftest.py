import gc
import os
import sys
from collections import defaultdict

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_DISABLE_AGENT_HINT"] = "1"
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ["SPARK_CONF_DIR"] = os.path.join(os.path.dirname(__file__), "spark")
# Two files of tests run at once, and a thread that spins while it waits would take the other's core.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Ranks and Spark's workers import helpers and models from `tests`.
os.environ["PYTHONPATH"] = os.path.dirname(os.path.dirname(__file__))

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")

# A test that asks for none of these, however indirectly, starts no Spark and launches no ranks.
SPARK_OR_RANKS = {"spark", "two_ranks", "three_ranks"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the unit tests, and deal the others to xdist's workers first, so that the workers end together."""
    files = defaultdict(list)
    for item in items:
        if not (item.get_closest_marker("slow") or SPARK_OR_RANKS.intersection(item.fixturenames)):
            item.add_marker(pytest.mark.unit)
        files[item.path].append(item)

    groups = defaultdict(list)
    for path, tests in files.items():
        # One worker runs all the files that need `movies`, which is thus trained once.
        groups["movies" if any("movies" in test.fixturenames for test in tests) else path.stem] += tests
    for name, tests in groups.items():
        for test in tests:
            test.add_marker(pytest.mark.xdist_group(name))

    def is_light(name):
        markers = [{marker.name for marker in test.iter_markers()} for test in groups[name]]
        return name != "movies", all("slow" not in each for each in markers), all("unit" in each for each in markers)

    items[:] = [test for name in sorted(groups, key=is_light) for test in groups[name]]


def pytest_collection_finish():
    # Each full collection of garbage would otherwise look through every module that the tests import.
    gc.freeze()


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from rec_spark.lake.session import local_session

    session = local_session(
        settings={
            "spark.master": "local[2]",
            "spark.python.daemon.module": "tests.worker_daemon",
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
            "spark.sql.shuffle.partitions": "2",
        }
    )
    yield session
    session.stop()


@pytest.fixture
def in_process(spark, monkeypatch):
    """Run the `train` stage's one rank in this process, which spares a launch's half minute of imports."""
    from tests.ranks import launch_here

    monkeypatch.setattr("rec_spark.stages.runs.launch", launch_here)


@pytest.fixture(scope="session")
def movies(spark, tmp_path_factory):
    """The main job, run once on two real ranks: its pipeline, its result and its ratings."""
    from types import SimpleNamespace

    import yaml

    from rec_spark import Pipeline
    from rec_spark.synthetic.ratings import generate_ratings
    from tests.configs import ratings_config

    folder = tmp_path_factory.mktemp("movies")
    ratings = generate_ratings(20_000, users=200, items=100)
    ratings.to_csv(folder / "ratings.csv", index=False)
    conf = folder / "conf.yaml"
    train = {"processes": 2, "epochs": 6, "batch_size": 256}
    conf.write_text(yaml.safe_dump(ratings_config(folder, folder / "ratings.csv", train=train)))
    pipeline = Pipeline.from_yaml(conf)
    return SimpleNamespace(pipeline=pipeline, result=pipeline.run(), ratings=ratings, conf=conf, folder=folder)


@pytest.fixture
def in_tasks(monkeypatch):
    """Make a few rows go the way of many: through Spark's tasks, each with a small piece."""
    monkeypatch.setattr("rec_spark.lake.tasks.SMALL_BYTES", 0)
    monkeypatch.setattr("rec_spark.lake.tasks.BYTES_PER_TASK", 300)
