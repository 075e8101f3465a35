"""Ctrl-C, as a terminal sends it: to the command's whole process group."""

import os
import signal
import sys
import time

import pytest
import yaml

from rec_spark import Pipeline
from rec_spark.synthetic.ratings import generate_ratings
from tests.commands import started
from tests.configs import ratings_config

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("stage", "sign_of_work"), [("prepare", "features/*"), ("train", "runs/*/checkpoints/*")])
def test_ctrl_c_gives_one_line_and_the_status_130(spark, tmp_path, capfd, stage, sign_of_work):
    generate_ratings(3000, users=40, items=40).to_csv(tmp_path / "ratings.csv", index=False)
    train = {"epochs": 10_000, "patience": 10_000, "processes": 1}
    config = ratings_config(tmp_path, tmp_path / "ratings.csv", train=train)
    (tmp_path / "conf.yaml").write_text(yaml.safe_dump(config))
    Pipeline(config).ingest()
    if stage == "train":
        Pipeline(config).prepare()
    capfd.readouterr()

    with started(sys.executable, "-m", "rec_spark", stage, "conf.yaml", cwd=tmp_path) as process:
        while not list((tmp_path / "work/movies").glob(sign_of_work)):
            assert process.poll() is None, "the stage has ended"
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGINT)
        status = process.wait(timeout=300)

    output = "".join(capfd.readouterr())
    assert (status, output.splitlines()[-1]) == (130, "Interrupted. Run the command again to continue.")
    assert "Traceback" not in output
