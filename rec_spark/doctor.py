"""`rec-spark doctor`: checks of the environment, each with the command that mends it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import distributions

from packaging.utils import canonicalize_name
from packaging.version import Version

from rec_spark.errors import RecSparkError

Installed = Mapping[str, Version]
# torch 2.11 goes with torchrec and FBGEMM 1.6, 2.12 with 1.7, and so on.
_MINORS_APART = 5


@dataclass(frozen=True)
class Finding:
    text: str
    remedy: str | None = None


def examine() -> None:
    installed: Installed = {
        canonicalize_name(found.name): Version(found.version) for found in distributions() if found.name
    }
    checks: dict[str, Callable[[], Finding]] = {
        "Java": check_java,
        "Delta": check_delta,
        "TorchRec": lambda: check_versions(installed, has_driver=_has_driver()) or check_import(installed),
        "GPUs": lambda: check_gpus(installed),
    }
    faults = 0
    for name, check in checks.items():
        finding = check()
        print(f"{'FAULT' if finding.remedy else 'ok':6}{name}: {finding.text}", flush=True)
        if finding.remedy:
            print(f"      To mend it: {finding.remedy}")
            faults += 1
    if faults:
        raise RecSparkError(f"{faults} of {len(checks)} checks failed.")


def check_java() -> Finding:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(os.path.join(home, "bin", "java") if home else "java")
    install = (
        "brew install --cask temurin@17" if sys.platform == "darwin" else "sudo apt-get install openjdk-17-jre-headless"
    )
    if java is None:
        return (
            Finding(f"JAVA_HOME is {home}, which has no bin/java", "unset JAVA_HOME")
            if home
            else Finding("not found", install)
        )
    found = re.search(
        r'version "(?:1\.)?(\d+)', subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    )
    if not found or int(found[1]) not in (17, 21):
        return Finding(f"Spark 4 needs Java 17 or 21, and {java} is {found[1] if found else 'broken'}", install)
    return Finding(f"version {found[1]}")


def check_delta() -> Finding:
    from rec_spark.lake.faults import short_spark_errors
    from rec_spark.lake.session import delta_package, get_session

    if check_java().remedy:
        return Finding("not checked, since Spark needs Java")
    try:
        with short_spark_errors("writing a Delta table"), tempfile.TemporaryDirectory() as folder:
            get_session().range(1).write.format("delta").save(folder)
    except RecSparkError as error:
        # Ivy looks in the local Maven repository first, and Maven can be told of a proxy or a mirror.
        return Finding(str(error).splitlines()[0], f"mvn dependency:get -Dartifact={delta_package()}")
    return Finding(f"wrote a table with {delta_package()}")


def check_versions(installed: Installed, *, has_driver: bool) -> Finding | None:
    """The fault, if torch, torchrec and FBGEMM are not one release, in the build that suits the machine."""
    if "torch" not in installed:
        return Finding("torch is not installed", _pip("install", "torch==2.11.*"))
    release = (1, installed["torch"].minor - _MINORS_APART)
    builds = [name for name in ("fbgemm-gpu", "fbgemm-gpu-cpu") if name in installed]
    if len(builds) == 2:
        fault = "fbgemm-gpu and fbgemm-gpu-cpu are both installed, and overwrite each other"
    elif not builds or "torchrec" not in installed:
        fault = "torchrec or FBGEMM is not installed"
    elif builds != [_build(has_driver)]:
        fault = f"{builds[0]} is installed, but this machine has {'an' if has_driver else 'no'} NVIDIA driver"
    elif any(installed[name].release[:2] != release for name in ("torchrec", *builds)):
        found = ", ".join(f"{name} {installed[name]}" for name in ("torch", "torchrec", *builds))
        fault = f"{found} are not one release"
    else:
        return None
    return Finding(fault, _reinstall(installed, has_driver))


def check_import(installed: Installed) -> Finding:
    # In a process of its own, since a mismatched build can crash it.
    tried = subprocess.run([sys.executable, "-c", "import torchrec.distributed"], capture_output=True, text=True)
    if tried.returncode:
        cause = (tried.stderr.strip().splitlines() or ["it crashed"])[-1]
        return Finding(f"it does not import: {cause}", _reinstall(installed, _has_driver()))
    return Finding(f"torchrec {installed['torchrec']} on torch {installed['torch']}")


def check_gpus(installed: Installed) -> Finding:
    if not _has_driver() or "torch" not in installed:
        return Finding("none, so training will use the CPU")
    import torch

    if torch.version.cuda is None:
        return Finding(
            "torch is a build for CPUs", _pip("install", "--force-reinstall", f"torch=={installed['torch'].public}")
        )
    if not torch.cuda.is_available():
        return Finding(f"the NVIDIA driver cannot run CUDA {torch.version.cuda}", "sudo ubuntu-drivers install")
    return Finding(", ".join(torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())))


def _has_driver() -> bool:
    return shutil.which("nvidia-smi") is not None


def _build(has_driver: bool) -> str:
    return "fbgemm-gpu" if has_driver else "fbgemm-gpu-cpu"


def _reinstall(installed: Installed, has_driver: bool) -> str:
    release = f"1.{installed['torch'].minor - _MINORS_APART}.*"
    install = _pip("install", "--no-deps", f"torchrec=={release}", f"{_build(has_driver)}=={release}")
    return f"{_pip('uninstall', '-y', 'fbgemm-gpu', 'fbgemm-gpu-cpu')} && {install}"


def _pip(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *arguments])
