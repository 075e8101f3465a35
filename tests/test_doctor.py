import re

import pytest
import torch

from rec_spark.bundle.tensors import read_tensors, write_tensors
from rec_spark.cli import main
from rec_spark.doctor.checks import check_java
from rec_spark.doctor.reference import difference_from_plain_pytorch
from rec_spark.testing.jobs import make_job, train_here


@pytest.mark.core
def test_this_environment_passes(spark, capsys):
    assert main(["doctor"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 5


@pytest.mark.slow
def test_the_self_test_passes_on_two_local_ranks_and_leaves_nothing_behind(spark, tmp_path, capsys):
    assert main(["doctor", "--train", "--workspace", str(tmp_path)]) == 0

    report = capsys.readouterr().out
    assert len(re.findall("^ok ", report, re.MULTILINE)) == 7
    assert "2 ranks on the driver" in report
    assert list(tmp_path.iterdir()) == []


def test_the_self_tests_comparison_notices_one_weight_that_moved_a_tenth_too_far(tmp_path):
    plain_sgd = {"optimizer": "sgd", "embedding_optimizer": "sgd", "id_dropout": 0, "learning_rate": 0.3}
    model = {"type": "wide_deep", "dim": 8, "layers": [16], "dropout": 0}
    make_job(tmp_path, model=model, max_steps=6, eval_every=3, keep=2, reader="arrow", **plain_sgd)
    train_here(tmp_path)
    steps = {"ranks": 1, "first_step": 3, "last_step": 6}
    assert difference_from_plain_pytorch(str(tmp_path), **steps) < 1e-3

    first, last = (str(tmp_path / f"checkpoints/step-00000000{step}/dense.safetensors") for step in (3, 6))
    before, after = read_tensors(first), read_tensors(last)
    name = max(after, key=lambda name: after[name].numel())
    write_tensors(last, after | {name: torch.lerp(before[name], after[name], 1.1)})

    assert difference_from_plain_pytorch(str(tmp_path), **steps) == pytest.approx(0.1, abs=1e-3)


def test_an_old_java_is_a_fault(tmp_path, monkeypatch):
    java = tmp_path / "bin/java"
    java.parent.mkdir()
    java.write_text("#!/bin/sh\necho 'openjdk version \"1.8.0_402\"' >&2\n")
    java.chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))

    finding = check_java()

    assert finding.text.endswith("is 8")
    assert "17" in finding.remedy
