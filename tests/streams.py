"""A news site whose model follows a stream, and a Kafka broker on loopback."""

import json
import sys
from contextlib import contextmanager

import numpy as np
import pandas as pd

from rec_spark import Pipeline
from tests.commands import BIN, run, serving
from tests.ranks import free_port

START = 1_700_000_000


def first_events():
    """An hour in which 30 readers read the articles a0 to a19, the lower ones more."""
    generator = np.random.default_rng(0)
    columns = {"user": generator.integers(30, size=400), "item": (20 * generator.random(400) ** 3).astype(int)}
    rows = pd.DataFrame(columns).assign(at=START + 9 * np.arange(400))
    return rows.assign(user="u" + rows.user.astype(str), item="a" + rows.item.astype(str))


def rush_for(item, *, hour, readers=40):
    """New readers all read one article."""
    return pd.DataFrame(
        {"user": [f"{item}_{each}" for each in range(readers)], "item": item, "at": START + 3600 * hour}
    )


def news_settings(folder, source, **data):
    return {
        "name": "news",
        "workspace": str(folder / "work"),
        "data": {"source": str(source), "time": "at", **data},
        "split": {"fractions": [0.9, 0.1, 0]},
        "features": {"categorical": ["user", "item"]},
        "model": {"type": "trending", "query": ["user"], "candidate": ["item"], "recency": "10m"},
        "evaluate": {"als": False},
        "serving": {"live": True, "every": "1h", "carry": ["past"]},
        "mlflow": {"gate": False},
    }


def top_of(model, user="u0", top=1, **params):
    """Ask a loaded model, once it has looked for new increments."""
    model.unwrap_python_model().predictor.catch_up()
    return model.predict({"user": [user]}, params={"top": top, **params})[0]


def event_count(model):
    predictor = model.unwrap_python_model().predictor
    predictor.catch_up()
    return predictor._maker.assortment().state.event_count


@contextmanager
def kafka_broker(folder):
    """Yield the address of a broker, from the JARs that `make test-slow` fetches."""
    port, controller = free_port(), free_port()
    properties = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "controller.quorum.voters": f"1@127.0.0.1:{controller}",
        "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}",
        "controller.listener.names": "CONTROLLER",
        "log.dirs": folder / "kafka",
        "num.partitions": 2,
        "offsets.topic.replication.factor": 1,
    }
    (folder / "broker.properties").write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    java = ("java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-cp", f"{BIN.parent}/kafka/*")
    run(
        *java,
        "kafka.tools.StorageTool",
        "format",
        "-t",
        "cmVjX3NwYXJrX3Rlc3RzMA",
        "-c",
        "broker.properties",
        cwd=folder,
    )
    with serving(*java, "kafka.Kafka", "broker.properties", port=port, cwd=folder):
        yield f"127.0.0.1:{port}"


def follow_topic(folder, address):
    """Be a user's program, whose first pipeline starts a Spark session that can read Kafka. Print what it sees."""
    import mlflow

    from rec_spark.lake.session import expect_small_job, get_session

    source = f"kafka://{address}/clicks"
    expect_small_job()
    spark = get_session(paths=[source])

    def send(rows, *others):
        messages = [(each,) for each in (*rows.to_json(orient="records", lines=True).splitlines(), *others)]
        writer = spark.createDataFrame(messages, "value string").write.format("kafka")
        writer.options(topic="clicks", **{"kafka.bootstrap.servers": address}).save()

    send(first_events())
    pipeline = Pipeline(news_settings(folder, source))
    model = mlflow.pyfunc.load_model(pipeline.run().model_uri)
    send(rush_for("fresh", hour=2), "{not json", '{"user": "u1", "item": "a1", "at": "soon"}')
    pipeline.stream(once=True)
    seen = {"top": top_of(model), "events": event_count(model)}
    pipeline.forget(pd.DataFrame({"user": ["fresh_7"]}))
    pipeline.ingest()
    tables = folder / "work/news/tables"
    counts = {name: spark.read.format("delta").load(str(tables / name)).count() for name in ("raw", "stream_rejects")}
    print(json.dumps(seen | counts))


if __name__ == "__main__":
    from pathlib import Path

    follow_topic(Path(sys.argv[1]), sys.argv[2])
