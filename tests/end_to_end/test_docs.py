"""The manual's examples run, and its links lead somewhere, and its generated pages are current."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main
import yaml

from benchmarks.quality.tasks import TASKS
from rec_spark.cli import app
from rec_spark.config.load import load_config, parse_config
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.testing.rows import FEATURES
from tests.commands import CHECKOUT
from tools import api_reference, config_reference

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.slow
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


@pytest.mark.parametrize("path", sorted((CHECKOUT / "conf").glob("*.yaml")), ids=lambda path: path.name)
def test_a_shipped_config_is_valid(path):
    assert load_config(path).variants()


@pytest.mark.parametrize("task", TASKS.values(), ids=lambda task: task.name)
def test_a_quality_tasks_configs_are_valid(task):
    assert all(parse_config(*task.config_of(model, {"name": task.name})).variants() for model in task.models)


@pytest.mark.parametrize(("page", "tool"), [("config.md", config_reference), ("api.md", api_reference)])
def test_a_generated_page_is_what_the_code_gives(page, tool):
    assert (CHECKOUT / "docs" / page).read_text() == tool.reference(), "run `make docs`"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, CHECKOUT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES[0].read_text(), re.M))

    assert listed == {page.name for page in PAGES[1:]}


def test_the_pages_that_code_and_notebooks_name_exist():
    files = [path for folder in ("rec_spark", "notebooks", "benchmarks") for path in (CHECKOUT / folder).rglob("*.py")]
    named = {name for path in files for name in re.findall(r"docs/\w+\.md", path.read_text())}

    assert "docs/install.md" in named
    assert [name for name in named if not (CHECKOUT / name).is_file()] == []


def test_every_command_that_a_scheduler_would_run_has_a_job():
    commands = set(typer.main.get_command(app).commands) - {"init", "demo", "plan"}

    assert {script.stem for script in (CHECKOUT / "jobs").glob("*.py")} == commands
