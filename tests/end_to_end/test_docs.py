"""The manual's examples run, and its generated page is current."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main
import yaml

from rec_spark.cli import app
from rec_spark.config.load import load_config, parse_config
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.testing.rows import FEATURES
from tests.commands import CHECKOUT
from tools.config_reference import reference

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


def test_the_python_examples_run(spark, in_process, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generate_ratings(3000, users=40, items=40).to_csv("ratings.csv", index=False)
    Path("movies.yaml").write_text(blocks("yaml")[0])
    names = {}

    for block in blocks("python"):
        exec(block, names)

    assert [0 < score < 1 for score in names["scores"]] == [True, True]
    assert len(Path("best.csv").read_text().splitlines()) > 40
    assert len(names["Concatenation"](names["Options"](type="own"), FEATURES).tables) == len(FEATURES.ids)


@pytest.mark.parametrize("block", blocks("yaml"), ids=lambda block: " ".join(block.split())[:40])
def test_a_yaml_example_is_a_config_or_sections_of_one(block):
    settings = yaml.safe_load(block)

    if "name" in settings:
        assert parse_config(settings).variants()
    else:
        assert all(
            RecommenderConfig.model_fields[key].annotation.model_validate(section) for key, section in settings.items()
        )


@pytest.mark.parametrize(
    "line", [line for block in blocks("sh") for line in block.splitlines() if line.startswith("rec-spark")]
)
def test_a_command_has_only_real_options_and_configs(line):
    _, command, *arguments = shlex.split(line, comments=True)

    parsed = typer.main.get_command(app).commands[command].make_context(command, arguments)

    conf = parsed.params.get("conf", "")
    assert not conf.startswith("conf/") or load_config(CHECKOUT / conf)


def test_the_page_of_keys_is_what_the_code_gives():
    assert (CHECKOUT / "docs/config.md").read_text() == reference(), "run `make docs`"
