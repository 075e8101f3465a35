"""No password or token reaches a message, a traceback or a parameter."""

import logging
import threading
import traceback
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rec_spark import Pipeline, RecSparkError
from rec_spark.cli import main
from rec_spark.config.load import load_config, parse_config
from rec_spark.errors import redacted, without_secrets
from rec_spark.terminal import say
from tests.configs import context_of, ratings_config

SECRET = "hunter" + "2x"


@pytest.fixture
def site(tmp_path):
    """The address of a server of the files in `tmp_path`."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


def traceback_of(action):
    with pytest.raises(RecSparkError) as raised:
        action()
    return "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://ann:pw@db:5432/mlflow", "postgresql://db:5432/mlflow"),
        ("postgresql://ann@corp:p/w?x#y@z@db/mlflow?sslkey=k", "postgresql://db/mlflow"),
        ("https://ann:1234/w@files/a.csv", "https://files/a.csv"),
        ("https://token@files/a.csv#key", "https://files/a.csv"),
        ("https://files/a.csv?token", "https://files/a.csv"),
        ("https://files/a.csv?mail=a@b&token=t", "https://files/a.csv"),
        ("https://files:8080/a.csv?mail=a@b&token=t", "https://***"),
        ("sc://cluster:443/;token=t", "sc://cluster:443/"),
        ("SELECT * FROM csv.`s3a://key:a/b@lake/a` WHERE x = '?'", "SELECT * FROM csv.`s3a://lake/a` WHERE x = '?'"),
        ('["s3://lake/a","https://ann:pw@files/b"]', '["s3://lake/a","https://files/b"]'),
    ],
)
def test_a_login_and_parameters_are_removed(url, shown):
    assert without_secrets(url) == shown


@pytest.mark.parametrize(
    "text",
    [
        "abfss://container@account.dfs.core.windows.net/a/b",
        "s3://lake/time=10:30/ann@corp/part-?.csv",
        "http://127.0.0.1:5000/ann@corp.csv",
        "sqlite:////data/a b/mlflow.db",
        "There is no model at models:/movies@champion. Has `rec-spark register` run?",
    ],
)
def test_text_with_no_secret_stays_as_it_is(text):
    assert without_secrets(text) == redacted(text) == text


@given(st.text("ab1/?#@:%'\"\\.,)", min_size=1), st.sampled_from(["https", "mysql+pymysql", "s3a"]))
def test_a_password_of_any_characters_leaves_a_message(password, scheme):
    error = RecSparkError(f"It said: '{scheme}://ann:{password}@db/a' is down.")

    assert str(error) == f"It said: '{scheme}://db/a' is down."


def test_the_terminal_shows_no_token_of_a_url_or_of_a_request(capsys):
    say(f"https://files/a?sig={SECRET}: retries exceeded with url: /a?sig={SECRET} (refused)")

    assert capsys.readouterr().err == "https://files/a: retries exceeded with url: /a (refused)\n"


def test_a_piece_of_a_password_that_a_library_takes_for_a_port_is_masked(tmp_path):
    url = f"ftp://ann:{SECRET}/two words@files/a.csv"
    parse_config(ratings_config(tmp_path, url))

    def connect():
        try:
            return urlsplit(url).port
        except ValueError as error:
            raise RecSparkError(f"Cannot open {url}: {error}") from error

    shown = traceback_of(connect)

    assert "Port could not be cast" in shown
    assert SECRET not in shown
    assert "words" not in shown


def test_a_failing_tracking_server_is_named_without_its_password(tmp_path, site):
    pipeline = Pipeline(ratings_config(tmp_path, mlflow={"tracking_uri": f"http://ann:{SECRET}@{site}"}))

    def promote():
        pipeline.promote(1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        # A request that is never answered fails as one to a server that is down does.
        patch.setattr(SimpleHTTPRequestHandler, "handle", lambda self: None)
        shown = traceback_of(promote)

    assert f"http://{site}/api" in shown
    assert SECRET not in shown


def test_a_tracking_password_that_would_be_read_as_a_host_is_refused(tmp_path, site):
    context = context_of(ratings_config(tmp_path, mlflow={"tracking_uri": f"http://ann:{SECRET}/x@{site}"}))

    with pytest.raises(RecSparkError, match=f"The password for http://{site} holds '/'"):
        _ = context.tracking


@pytest.mark.parametrize("name", ["missing.yaml", "broken.yaml"])
def test_a_config_at_a_url_is_named_without_its_token(tmp_path, site, name):
    (tmp_path / "broken.yaml").write_text("name: [")
    url = f"http://{site}/{name}?token={SECRET}"

    shown = traceback_of(lambda: load_config(url))

    assert f"http://{site}/{name}" in shown
    assert SECRET not in shown


@pytest.mark.parametrize(
    "assignment",
    [
        f"mlflow.tracking_uri:https://ann:{SECRET}@db",
        f"mlflow.tracking_uri https://ann:{SECRET}.x@db?a=b",
        f"name=https://ann:{SECRET}@db",
        f"mlflow.alias=https://db?token={SECRET}",
    ],
)
def test_a_mistaken_override_is_shown_without_its_secret(tmp_path, capsys, assignment):
    (tmp_path / "conf.yaml").write_text("name: movies")

    assert main(["ingest", str(tmp_path / "conf.yaml"), "--set", assignment]) == 1

    shown = capsys.readouterr().err
    assert "https://db" in shown
    assert SECRET not in shown


def test_nested_parameters_and_mlflows_log_hold_no_secret(tmp_path, capsys):
    url = f"https://ann:{SECRET}@files/a.csv?token={SECRET}"
    tracking = context_of(ratings_config(tmp_path)).tracking

    run = tracking.start_run({"data": {"joins": [{"source": url}]}, "model": {"options": {"vectors": (url,)}}})
    logging.getLogger("mlflow.store").error("Cannot reach %s", url)

    assert tracking.client.get_run(run).data.params == {
        "data.joins": "[{'source': 'https://files/a.csv'}]",
        "model.options": "{'vectors': ('https://files/a.csv',)}",
    }
    assert capsys.readouterr().err.endswith("Cannot reach https://files/a.csv\n")
