"""The platforms and the versions that are supported, and the command that completes an installation.

The wheel brings neither Spark nor TorchRec, since a cluster has a Spark and a torch of its own. Its extras do.
"""

import os
import platform
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from packaging.version import Version

from rec_spark.errors import RecSparkError

Installed = Mapping[str, Version]

DELTA_FOR_SPARK = {"3.5": "3.3.2", "4.0": "4.0.1", "4.1": "4.4.1", "4.2": "4.4.1"}
"""The tested releases of Spark, oldest first, each with the version of Delta that a local session fetches."""
JAVA_FOR_SPARK = {3: ("8", "11", "17"), 4: ("17", "21")}
TORCH_MINOR_VERSIONS = range(11, 15)
# torch 2.11 goes with torchrec and FBGEMM 1.6 and with torchvision 0.26, 2.12 with 1.7 and 0.27, and so on.
_TORCHREC_OFFSET = -5
_TORCHVISION_OFFSET = 15
_OWN_SPARK = "a machine with no cluster"
_FBGEMM_BUILDS = ("fbgemm-gpu", "fbgemm-gpu-cpu")
_PACKAGES = (
    "rec-spark",
    "torch",
    "torchrec",
    *_FBGEMM_BUILDS,
    "torchvision",
    "pyspark",
    "delta-spark",
    "lightning",
    "mlflow",
    "pyarrow",
)


@dataclass(frozen=True)
class Finding:
    text: str
    remedy: str | None = None
    """What fixes the fault, or None if the check passed."""

    def __str__(self) -> str:
        return f"{self.text}. To fix it: {self.remedy}" if self.remedy else self.text


def installed_versions() -> Installed:
    """Return the versions of those packages that are installed and that must suit each other."""
    installed = {}
    for name in _PACKAGES:
        try:
            installed[name] = Version(version(name))
        except PackageNotFoundError:
            continue
    return installed


def require_spark() -> None:
    """Refuse a platform on which no command can work. If PySpark is missing, name all that there is to install."""
    if sys.platform == "win32":
        raise RecSparkError("rec_spark runs on Linux and macOS. On Windows, use WSL 2.")
    if find_spec("pyspark") is None:
        spark, delta = list(DELTA_FOR_SPARK.items())[-1]
        command = pip_command("install", f"pyspark=={spark}.*", f"delta-spark=={delta}")
        fault = torchrec_fault(installed_versions(), has_driver=has_nvidia_driver()) if has_fbgemm_builds() else None
        if fault:
            command += f" && {fault.remedy}"
        raise RecSparkError(
            "PySpark is not installed. On a cluster, start this through spark-submit or a notebook. "
            f"On a machine with no Spark of its own, run:\n  {command}"
        )


def spark_release(spark_version: str) -> str:
    """Return the release of a version of Spark, such as 4.0 for `4.0.1-amzn-0`, or refuse one that is too old."""
    release, oldest = ".".join(spark_version.split(".")[:2]), next(iter(DELTA_FOR_SPARK))
    if Version(release) < Version(oldest):
        raise RecSparkError(
            f"rec_spark needs Spark {oldest} or later, and this is {spark_version}. "
            "On Databricks, that is the runtimes from 14.3 on."
        )
    return release


def torchrec_fault(installed: Installed, *, has_driver: bool) -> Finding | None:
    """Return a fault unless torch, torchrec and FBGEMM are of one release, in the build that suits the machine."""
    if not has_fbgemm_builds():
        return Finding(
            "FBGEMM, which trains recommenders, has no build for this machine", "train on Linux on x86-64 processors"
        )
    builds = [name for name in _FBGEMM_BUILDS if name in installed]
    minor = _torch_minor_version(installed)
    releases = dict.fromkeys(("torchrec", *builds), f"1.{minor + _TORCHREC_OFFSET}") | {"torch": f"2.{minor}"}
    # Lightning imports torchvision if it is there, as it is on Databricks.
    if "torchvision" in installed:
        releases["torchvision"] = f"0.{minor + _TORCHVISION_OFFSET}"
    build = "fbgemm-gpu" if has_driver else "fbgemm-gpu-cpu"
    if len(builds) == 2:
        fault = "fbgemm-gpu and fbgemm-gpu-cpu are both installed, and overwrite each other"
    elif not builds or not releases.keys() <= installed.keys():
        fault = "TorchRec and FBGEMM, which train recommenders, are not installed"
    elif builds != [build]:
        fault = f"{builds[0]} is installed, but this machine has {'an' if has_driver else 'no'} NVIDIA driver"
    elif any(f"{installed[name].major}.{installed[name].minor}" != release for name, release in releases.items()):
        versions = ", ".join(f"{name} {installed[name]}" for name in sorted(releases))
        fault = f"{versions} are not one supported release"
    else:
        return None
    return Finding(fault, reinstall_command(installed, has_driver=has_driver))


def reinstall_command(installed: Installed, *, has_driver: bool) -> str:
    """Return the command that installs the TorchRec and the FBGEMM of this torch, or of a supported one."""
    minor = _torch_minor_version(installed)
    release = f"1.{minor + _TORCHREC_OFFSET}.*"
    packages = [f"torch==2.{minor}.*", f"torchrec=={release}"]
    if "torchvision" in installed:
        packages.append(f"torchvision==0.{minor + _TORCHVISION_OFFSET}.*")
    # torchrec brings the newest CUDA build of FBGEMM, whatever its own release and whatever the machine.
    commands = [
        pip_command("install", *packages),
        pip_command("uninstall", "-y", *_FBGEMM_BUILDS),
        pip_command("install", "--no-deps", f"{'fbgemm-gpu' if has_driver else 'fbgemm-gpu-cpu'}=={release}"),
    ]
    return " && ".join(commands)


def is_on_databricks() -> bool:
    return "DATABRICKS_RUNTIME_VERSION" in os.environ or is_serverless()


def is_serverless() -> bool:
    """Whether this is Databricks's serverless compute. Its GPUs do not always set the last of these variables."""
    return (
        os.environ.get("DATABRICKS_RUNTIME_VERSION", "").startswith("client.")
        or "DATABRICKS_ENV_VERSION" in os.environ
        or os.environ.get("IS_SERVERLESS", "").lower() == "true"
    )


def platform_name() -> str:
    if is_serverless():
        return "Databricks serverless"
    if is_on_databricks():
        return f"Databricks {os.environ['DATABRICKS_RUNTIME_VERSION']}"
    return "a cluster" if {"PYSPARK_GATEWAY_PORT", "SPARK_REMOTE"} & os.environ.keys() else _OWN_SPARK


def install_line(installed: Installed) -> str:
    """Return the line that installs the wheel on this platform. It keeps the platform's torch if that is supported."""
    minor = _torch_minor_version(installed)
    extras = ["spark"] * (platform_name() == _OWN_SPARK) + [f"torch2{minor}"]
    words = ["%pip" if is_on_databricks() else "pip", "install", f'"WHEEL[{",".join(extras)}]"']
    if "torchvision" in installed and installed["torchvision"].minor != minor + _TORCHVISION_OFFSET:
        words.append(f'"torchvision==0.{minor + _TORCHVISION_OFFSET}.*"')
    return " ".join(words)


def has_nvidia_driver() -> bool:
    return shutil.which("nvidia-smi") is not None


def has_fbgemm_builds() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64"


def pip_command(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def _torch_minor_version(installed: Installed) -> int:
    """Return the installed torch's minor version, or the nearest that is supported."""
    minor = installed["torch"].minor if "torch" in installed else TORCH_MINOR_VERSIONS[-1]
    return min(max(minor, TORCH_MINOR_VERSIONS[0]), TORCH_MINOR_VERSIONS[-1])
