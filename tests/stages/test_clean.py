"""Whose a pipeline's folder is, and what `clean` keeps in it."""

import os
import tarfile
from pathlib import Path

import pytest

from rec_spark import Pipeline, RecSparkError
from rec_spark.bundle.manifest import Bundle
from rec_spark.stages.attempts import Attempt
from rec_spark.stages.clean import Inventory, StartedRun, needed_paths
from rec_spark.workspace import layout
from rec_spark.workspace.manifests import Lineage, Parent, PrepareManifest, SplitParameters
from rec_spark.workspace.model_copies import RegisteredModel
from tests.configs import ratings_config

ID = "0123456789ab"
RUNS = [StartedRun(f"runs/{n}", f"features/{n}", is_finished=n not in (2, 5)) for n in range(1, 6)]
ATTEMPTS = {f"attempts/{n}": Attempt(run=f"runs/{n}", mlflow_run=f"tracked {n}", placement="") for n in range(1, 6)}


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def of_runs(*numbers):
    return {f"{folder}/{number}" for folder in ("runs", "features", "attempts") for number in numbers}


@pytest.mark.parametrize("theirs", ["features/customers.parquet", "scratch/notes.txt", "ingest.json", "tables/raw/a"])
@pytest.mark.parametrize("command", ["clean", "ingest", "run", "recommend", "refresh"])
def test_no_command_touches_a_folder_that_no_pipeline_made(tmp_path, command, theirs):
    touch(tmp_path / "work/movies", theirs)

    with pytest.raises(RecSparkError, match="did not make that folder"):
        getattr(Pipeline(ratings_config(tmp_path, "ratings.csv")), command)()

    assert files_in(tmp_path / "work") == [f"movies/{theirs}"]


@pytest.mark.parametrize("left", [[], ["lock", "tables/rejects/a"], [f"served/m-{'0' * 32}/used"]])
def test_a_folder_is_ours_if_it_is_empty_or_a_failed_ingest_or_inference_left_it(tmp_path, left):
    touch(tmp_path, *left)

    layout.claim_folder(str(tmp_path))

    assert (tmp_path / layout.MARKER).exists()


@pytest.mark.parametrize("release", ["format-1-registry", "format-2"])
def test_an_earlier_releases_folders_are_ours_with_every_entry_in_them(tmp_path, release):
    with tarfile.open(Path(__file__).parents[1] / f"fixtures/{release}.tar.xz") as archive:
        archive.extractall(tmp_path, [each for each in archive if each.name.count("/") <= 4], filter="data")
    folders = [path.parent for path in tmp_path.glob("work/*/ingest.json")]

    assert folders
    for folder in folders:
        layout.claim_folder(str(folder))
        assert set(os.listdir(folder)) <= set(layout.PIPELINE_ENTRIES)
        for child in filter(Path.is_dir, folder.iterdir()):
            assert len(layout.own_entries(str(folder), child.name)) == len(os.listdir(child))


def test_clean_leaves_a_users_files_in_our_own_folder(tmp_path):
    folder = tmp_path / "work/movies"
    layout.claim_folder(str(folder))
    theirs = ["attempts/notes.json", "features/customers.parquet", "runs/monday/a", "scratch/a", "splits/test.csv"]
    touch(folder, *theirs, *(f"{name}/{ID}/a" for name in ("features", "runs", "scratch", "splits")))
    for name in files_in(folder):
        os.utime(folder / name, (0, 0))

    # Other tests register a model named `movies`, of which `clean` would keep a copy.
    Pipeline(ratings_config(tmp_path, mlflow={"model_name": "never_registered"})).clean()

    assert sorted(set(files_in(folder)) - {layout.MARKER, layout.LOCK}) == theirs


@pytest.mark.parametrize(("keep", "kept"), [(1, [4, 5]), (3, [1, 3, 4, 5])])
def test_the_last_finished_runs_are_kept_and_an_unfinished_one_only_if_it_is_the_latest(keep, kept):
    assert needed_paths(Inventory(runs=RUNS, attempts=ATTEMPTS), keep=keep) == of_runs(*kept)


def test_a_model_with_an_alias_keeps_its_run_its_split_its_copy_and_itself_before_the_refit():
    lineage = Lineage(
        prepared="",
        delta_versions={},
        started_from=None,
        newest=None,
        split=SplitParameters(moved_to_training=("splits/a",)),
        before_refit={"weights": "runs/1/model-float32", "features": "carried/a/features"},
    )
    champion = RegisteredModel("1", "served/a", (), "recommender", lineage, {}, "tracked 3")

    needed = needed_paths(Inventory(runs=RUNS, attempts=ATTEMPTS, aliased_models=[champion]), keep=1)

    assert needed == of_runs(1, 3, 4, 5) | {"served/a", "splits/a", "carried/a"}


def test_prepared_rows_keep_their_features_their_parent_and_their_retrievers():
    prepared = PrepareManifest.model_construct(
        features="features/new",
        parent=Parent(version="1", folder="served/parent"),
        retrievers=(Bundle(features="features/1", weights="runs/1/model-float32"),),
    )

    needed = needed_paths(Inventory(runs=RUNS, attempts=ATTEMPTS, prepared=prepared), keep=1)

    assert needed == of_runs(1, 4, 5) | {"features/new", "served/parent"}
