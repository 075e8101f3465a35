"""The limits on cores are respected, and a local Spark keeps its files private."""

import os
import stat
from pathlib import Path

import pytest
import torch

from rec_spark import machine
from rec_spark.config.train import Train
from rec_spark.lake import session
from rec_spark.stages.placement import place_ranks
from rec_spark.testing.jobs import make_job, train_here
from rec_spark.training import rank


@pytest.fixture(autouse=True)
def eight_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "")


@pytest.mark.parametrize(
    ("files", "threads", "ranks", "cores"),
    [
        ({}, "", 1, 8),
        ({}, "", 2, 4),
        ({}, "3", 2, 3),
        ({}, "64", 1, 8),
        ({}, "2,1", 1, 2),
        ({"cpu.max": "max 100000"}, "", 1, 8),
        ({"cpu.max": "250000 100000"}, "", 1, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "", 1, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, "", 4, 1),
    ],
)
def test_the_affinity_the_quota_and_the_variable_bound_the_cores(tmp_path, monkeypatch, files, threads, ranks, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("OMP_NUM_THREADS", threads)

    assert machine.usable_cores(shared_by=ranks) == cores


def test_training_uses_one_thread_if_the_user_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = []
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    make_job(tmp_path / "run", model={"type": "dcn"}, epochs=1)

    train_here(tmp_path / "run")

    assert set(threads) == {1}


@pytest.mark.parametrize(("users", "cores"), [("", 8), ("2", 2)])
def test_a_rank_obeys_the_users_variable_and_not_its_launchers(spark, monkeypatch, users, cores):
    monkeypatch.setenv("OMP_NUM_THREADS", users)
    placement = place_ranks(spark, Train(accelerator="cpu", on_driver=True))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(rank, "main", lambda _: None)

    rank.launched("run", placement.threads)

    assert machine.usable_cores() == cores


def test_a_local_spark_obeys_the_variable(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(session, "_start", dict)
    monkeypatch.setattr(session.LocalJvm, "record", lambda jvm, spark: None)

    assert session.local_session()["spark.master"] == "local[3]"


def test_no_other_user_can_enter_the_folder_of_the_shuffle_files(spark):
    (folder,) = spark._jvm.org.apache.spark.SparkEnv.get().blockManager().diskBlockManager().localDirsString()

    assert stat.S_IMODE(Path(folder).parent.stat().st_mode) == 0o700
