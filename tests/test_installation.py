"""What the wheel asks for, and what a user is told when something is missing."""

import re
import shlex
import sys
from importlib.metadata import metadata, requires

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.version import Version

from rec_spark import RecSparkError, installation
from rec_spark.installation import TORCH_MINOR_VERSIONS, spark_release, torchrec_fault
from rec_spark.lake.session import get_session
from tests.commands import BIN, CHECKOUT, run

MATCHED = {"torch": "2.11.0", "torchrec": "1.6.1", "fbgemm-gpu-cpu": "1.6.0"}
# The packages of Databricks's ML runtimes that bear on ours, from github.com/databricks/environments.
RUNTIMES = {
    "17.3": "torch==2.7.0 torchvision==0.22.0 numpy==2.1.3 pandas==2.2.3 pyarrow==19.0.1 protobuf==5.29.4 "
    "mlflow-skinny==3.0.1 pydantic==2.10.6 fsspec==2023.5.0 optuna==3.6.1 torchmetrics==1.6.0",
    "19": "torch==2.12.0 torchvision==0.27.0 numpy==2.3.4 pandas==2.3.3 pyarrow==21.0.0 protobuf==6.33.5 "
    "mlflow-skinny==3.12.0 pydantic==2.13.3 fsspec==2023.5.0 optuna==3.6.1",
}


def versions(pins):
    return {name: Version(version) for name, version in pins.items() if version}


def requirements_of(extra, **machine):
    parsed = map(Requirement, requires("rec-spark"))
    return {
        requirement.name: requirement.specifier
        for requirement in parsed
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra, **machine})
    }


@pytest.mark.parametrize(
    ("changes", "has_driver", "fault", "packages"),
    [
        ({"fbgemm-gpu": "1.6.0"}, False, "are both installed", "torch==2.11.* torchrec==1.6.* fbgemm-gpu-cpu==1.6.*"),
        ({"fbgemm-gpu": "1.6.0", "fbgemm-gpu-cpu": None}, False, "has no NVIDIA driver", "fbgemm-gpu-cpu==1.6.*"),
        ({}, True, "has an NVIDIA driver", "fbgemm-gpu==1.6.*"),
        ({"torch": "2.14.1"}, False, "not one supported release", "torchrec==1.9.* fbgemm-gpu-cpu==1.9.*"),
        ({"torchrec": None, "fbgemm-gpu-cpu": None}, False, "not installed", "torchrec==1.6.*"),
        ({"torch": "2.7.0", "torchvision": "0.22.0"}, False, "not one", "torch==2.11.* torchvision==0.26.*"),
    ],
)
def test_a_mismatch_comes_with_the_command_that_mends_it(changes, has_driver, fault, packages):
    finding = torchrec_fault(versions(MATCHED | changes), has_driver=has_driver)

    assert fault in finding.text
    assert "pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && " in finding.remedy
    assert set(packages.split()) <= set(shlex.split(finding.remedy))


@pytest.mark.parametrize("minor", TORCH_MINOR_VERSIONS)
def test_each_supported_torch_has_an_extra_that_is_a_matched_set_with_no_spark(minor):
    required = requirements_of(f"torch2{minor}", sys_platform="linux", platform_machine="x86_64")
    pins = {
        name: next(specifier.version for specifier in required[name] if specifier.operator == "==").replace("*", "0")
        for name in ("torch", "torchrec", "fbgemm-gpu")
    }

    assert f"torch2{minor}" in metadata("rec-spark").get_all("Provides-Extra")
    assert torchrec_fault(versions(pins), has_driver=True) is None
    assert not {"pyspark", "delta-spark"} & set(required)


def test_a_mac_installs_without_torchrec_and_is_told_where_recommenders_train(monkeypatch):
    assert "torchrec" not in requirements_of("torch214", sys_platform="darwin", platform_machine="arm64")
    monkeypatch.setattr(sys, "platform", "darwin")

    assert "Linux on x86-64" in str(torchrec_fault({}, has_driver=False))


def test_windows_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")

    with pytest.raises(RecSparkError, match="use WSL 2"):
        installation.require_spark()


@pytest.mark.parametrize("version", ["3.3.2", "3.4.1-amzn-0"])
def test_older_releases_of_spark_are_refused(version):
    assert spark_release("4.0.0+databricks.connect.17.3") == "4.0"
    with pytest.raises(RecSparkError, match=rf"needs Spark 3\.5 or later, and this is {version}"):
        spark_release(version)


@pytest.mark.parametrize(("server", "is_warned"), [("4.2.0", False), ("4.3.0", True)])
def test_spark_is_judged_by_the_servers_version_and_a_newer_one_is_used(spark, monkeypatch, capsys, server, is_warned):
    monkeypatch.setattr("pyspark.__version__", "4.4.0.dev0")
    monkeypatch.setattr(type(spark), "version", property(lambda _: server))

    assert get_session() is spark
    assert ("has been tested with Spark up to 4.2" in capsys.readouterr().err) == is_warned


def test_without_pyspark_the_first_command_says_what_to_install(tmp_path):
    script = "import sys; sys.modules['pyspark'] = None; from rec_spark.cli import main; sys.exit(main(['demo']))"

    output = run(sys.executable, "-c", script, cwd=tmp_path, status=1)

    assert "-m pip install 'pyspark==4.2.*' delta-spark==4.4.1" in output
    assert "Traceback" not in output


def resolved(folder, runtime, requirements):
    """Resolve as pip does, which keeps each installed version that satisfies the requirements."""
    (folder / "wanted.in").write_text("\n".join([*requirements, "torchvision"]))
    (folder / "pins.txt").write_text("\n".join(RUNTIMES[runtime].split()))
    machine = ["--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_39"]
    run(BIN / "uv", "pip", "compile", "wanted.in", "-o", "pins.txt", "--no-annotate", *machine, cwd=folder)
    return dict(re.findall(r"^([\w-]+)==(\S+)", (folder / "pins.txt").read_text(), re.MULTILINE))


def manuals_line(runtime):
    (line,) = re.findall(
        rf"^\| Databricks {runtime} ML \| `%pip install (.*?)`", (CHECKOUT / "docs/install.md").read_text(), re.M
    )
    return [word.replace("WHEEL", str(CHECKOUT)) for word in shlex.split(line)]


def bundles_libraries():
    targets = yaml.safe_load((CHECKOUT / "databricks.yml").read_text())["targets"]
    first, *others = targets["production"]["resources"]["jobs"]["nightly"]["tasks"]
    assert all(task["libraries"] == first["libraries"] for task in others)
    return [library["pypi"]["package"] if "pypi" in library else str(CHECKOUT) for library in first["libraries"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "requirements", "torch"),
    [("17.3", manuals_line, "2.11"), ("19", manuals_line, "2.12.0"), ("19", lambda _: bundles_libraries(), "2.12.0")],
)
def test_on_databricks_the_result_is_a_matched_set_that_keeps_the_runtimes_spark(
    runtime, requirements, torch, tmp_path
):
    pins = resolved(tmp_path, runtime, requirements(runtime))

    assert torchrec_fault(versions(pins), has_driver=True) is None
    assert pins["torch"].startswith(torch)
    assert not {"pyspark", "delta-spark", "py4j"} & set(pins)
    assert {f"{name}=={pins[name]}" for name in ("numpy", "pandas", "pyarrow")} <= set(RUNTIMES[runtime].split())
