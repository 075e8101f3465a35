import pytest
from packaging.version import Version

from rec_spark.cli import main
from rec_spark.doctor import check_java, check_versions

MATCHED = {"torch": "2.11.0", "torchrec": "1.6.1", "fbgemm-gpu-cpu": "1.6.0"}


@pytest.mark.core
def test_this_environment_passes(spark, capsys):
    assert main(["doctor"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 4


@pytest.mark.parametrize(
    ("changes", "has_driver", "fault", "remedy"),
    [
        ({"fbgemm-gpu": "1.6.0"}, False, "are both installed", "'torchrec==1.6.*' 'fbgemm-gpu-cpu==1.6.*'"),
        ({"fbgemm-gpu": "1.6.0", "fbgemm-gpu-cpu": None}, False, "has no NVIDIA driver", "'fbgemm-gpu-cpu==1.6.*'"),
        ({}, True, "has an NVIDIA driver", "'fbgemm-gpu==1.6.*'"),
        ({"torch": "2.14.1"}, False, "are not one release", "'torchrec==1.9.*' 'fbgemm-gpu-cpu==1.9.*'"),
    ],
)
def test_a_mismatch_comes_with_the_command_that_mends_it(changes, has_driver, fault, remedy):
    installed = {name: Version(version) for name, version in (MATCHED | changes).items() if version}

    finding = check_versions(installed, has_driver=has_driver)

    assert fault in finding.text
    assert "pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && " in finding.remedy
    assert finding.remedy.endswith(remedy)


def test_an_old_java_is_a_fault(tmp_path, monkeypatch):
    java = tmp_path / "bin/java"
    java.parent.mkdir()
    java.write_text("#!/bin/sh\necho 'openjdk version \"1.8.0_402\"' >&2\n")
    java.chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))

    finding = check_java()

    assert finding.text.endswith("is 8")
    assert "17" in finding.remedy
