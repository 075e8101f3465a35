"""`rec-spark doctor`: checks of the environment, each with the command that fixes it."""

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
_MINOR_VERSION_OFFSET = 5


@dataclass(frozen=True)
class Finding:
    text: str
    remedy: str | None = None
    """The command that fixes the fault, or None if the check passed."""


def run_checks() -> None:
    installed: Installed = {
        canonicalize_name(package.name): Version(package.version) for package in distributions() if package.name
    }
    checks: dict[str, Callable[[], Finding]] = {
        "Java": check_java,
        "Delta": check_delta,
        "TorchRec": lambda: check_versions(installed, has_driver=_has_driver()) or check_import(installed),
        "GPUs": lambda: check_gpus(installed),
    }
    fault_count = 0
    for name, check in checks.items():
        finding = check()
        print(f"{'FAULT' if finding.remedy else 'ok':6}{name}: {finding.text}", flush=True)
        if finding.remedy:
            print(f"      To fix it: {finding.remedy}")
            fault_count += 1
    if fault_count:
        raise RecSparkError(f"{fault_count} of {len(checks)} checks failed.")


def check_java() -> Finding:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(os.path.join(home, "bin", "java") if home else "java")
    if sys.platform == "darwin":
        install_command = "brew install --cask temurin@17"
    else:
        install_command = "sudo apt-get install openjdk-17-jre-headless"
    if java is None:
        if home:
            return Finding(f"JAVA_HOME is {home}, which has no bin/java", "unset JAVA_HOME")
        return Finding("not found", install_command)
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    match = re.search(r'version "(?:1\.)?(\d+)', banner)
    if not match or int(match[1]) not in (17, 21):
        return Finding(f"Spark 4 needs Java 17 or 21, and {java} is {match[1] if match else 'broken'}", install_command)
    return Finding(f"version {match[1]}")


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
    """Return a fault unless torch, torchrec and FBGEMM are of one release, in the build that suits the machine."""
    if "torch" not in installed:
        return Finding("torch is not installed", _pip_command("install", "torch==2.11.*"))
    release = (1, installed["torch"].minor - _MINOR_VERSION_OFFSET)
    builds = [name for name in ("fbgemm-gpu", "fbgemm-gpu-cpu") if name in installed]
    if len(builds) == 2:
        fault = "fbgemm-gpu and fbgemm-gpu-cpu are both installed, and overwrite each other"
    elif not builds or "torchrec" not in installed:
        fault = "torchrec or FBGEMM is not installed"
    elif builds != [_fbgemm_package(has_driver)]:
        fault = f"{builds[0]} is installed, but this machine has {'an' if has_driver else 'no'} NVIDIA driver"
    elif any(installed[name].release[:2] != release for name in ("torchrec", *builds)):
        versions = ", ".join(f"{name} {installed[name]}" for name in ("torch", "torchrec", *builds))
        fault = f"{versions} are not one release"
    else:
        return None
    return Finding(fault, _reinstall_command(installed, has_driver))


def check_import(installed: Installed) -> Finding:
    # The import runs in a subprocess, since a mismatched build can crash the interpreter.
    process = subprocess.run([sys.executable, "-c", "import torchrec.distributed"], capture_output=True, text=True)
    if process.returncode:
        cause = (process.stderr.strip().splitlines() or ["it crashed"])[-1]
        return Finding(f"it does not import: {cause}", _reinstall_command(installed, _has_driver()))
    return Finding(f"torchrec {installed['torchrec']} on torch {installed['torch']}")


def check_gpus(installed: Installed) -> Finding:
    if not _has_driver() or "torch" not in installed:
        return Finding("none, so training will use the CPU")
    import torch

    if torch.version.cuda is None:
        reinstall = _pip_command("install", "--force-reinstall", f"torch=={installed['torch'].public}")
        return Finding("torch is a CPU-only build", reinstall)
    if not torch.cuda.is_available():
        return Finding(f"the NVIDIA driver cannot run CUDA {torch.version.cuda}", "sudo ubuntu-drivers install")
    return Finding(", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())))


def _has_driver() -> bool:
    return shutil.which("nvidia-smi") is not None


def _fbgemm_package(has_driver: bool) -> str:
    return "fbgemm-gpu" if has_driver else "fbgemm-gpu-cpu"


def _reinstall_command(installed: Installed, has_driver: bool) -> str:
    release = f"1.{installed['torch'].minor - _MINOR_VERSION_OFFSET}.*"
    install = _pip_command("install", "--no-deps", f"torchrec=={release}", f"{_fbgemm_package(has_driver)}=={release}")
    return f"{_pip_command('uninstall', '-y', 'fbgemm-gpu', 'fbgemm-gpu-cpu')} && {install}"


def _pip_command(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *arguments])
