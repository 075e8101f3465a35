"""Checks of the environment, each with the command that fixes it."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable

from rec_spark.errors import RecSparkError
from rec_spark.installation import (
    JAVA_FOR_SPARK,
    Finding,
    has_nvidia_driver,
    install_line,
    installed_versions,
    is_on_databricks,
    pip_command,
    platform_name,
    reinstall_command,
    require_spark,
    torchrec_fault,
)


def run_checks() -> None:
    checks: dict[str, Callable[[], Finding]] = {
        "Platform": check_platform,
        "Java": check_java,
        "Delta": check_delta,
        "TorchRec": check_torchrec,
        "GPUs": check_gpus,
    }
    fault_count = 0
    for name, check in checks.items():
        finding = check()
        print(report_line(name, finding), flush=True)
        fault_count += finding.remedy is not None
    if fault_count:
        raise RecSparkError(f"{fault_count} of {len(checks)} checks failed.")


def report_line(name: str, finding: Finding) -> str:
    if finding.remedy is None:
        return f"ok    {name}: {finding.text}"
    return f"FAULT {name}: {finding.text}\n      To fix it: {finding.remedy}"


def check_platform() -> Finding:
    return Finding(f"{platform_name()}, where this installs rec_spark: {install_line(installed_versions())}")


def check_java() -> Finding:
    if is_on_databricks() or "SPARK_REMOTE" in os.environ:
        return Finding("Spark's server has its own")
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
    spark_version = installed_versions().get("pyspark")
    supported = JAVA_FOR_SPARK[3 if spark_version and spark_version.major == 3 else 4]
    if not match or match[1] not in supported:
        found = match[1] if match else "broken"
        return Finding(f"This Spark needs Java {' or '.join(supported)}, and {java} is {found}", install_command)
    return Finding(f"version {match[1]}")


def check_delta() -> Finding:
    try:
        require_spark()
    except RecSparkError as error:
        fault, _, command = str(error).partition("\n")
        return Finding(fault.partition(". ")[0], command.strip() or fault)
    from rec_spark import storage
    from rec_spark.lake.faults import short_spark_errors
    from rec_spark.lake.session import delta_package, get_session, is_local

    if check_java().remedy:
        return Finding("not checked, since Spark needs Java")
    package = delta_package()
    try:
        with short_spark_errors("writing a Delta table"), tempfile.TemporaryDirectory() as folder:
            spark = get_session()
            if not is_local(spark):
                return Finding(f"the server is Spark {spark.version}. `rec-spark doctor --train` writes tables there")
            spark.range(1).write.format("delta").save(storage.for_spark(folder))
    except RecSparkError as error:
        # Ivy looks in the local Maven repository first, and Maven can be told of a proxy or a mirror.
        return Finding(str(error).splitlines()[0], f"mvn dependency:get -Dartifact={package}")
    return Finding(f"Spark {spark.version} wrote a table with {package}")


def check_torchrec() -> Finding:
    installed, has_driver = installed_versions(), has_nvidia_driver()
    if fault := torchrec_fault(installed, has_driver=has_driver):
        return fault
    if errors := _errors_of("-c", "import torchrec.distributed"):
        return Finding(f"it does not import: {errors[-1]}", reinstall_command(installed, has_driver=has_driver))
    return Finding(f"torchrec {installed['torchrec']} on torch {installed['torch']}")


def check_gpus() -> Finding:
    installed = installed_versions()
    if not has_nvidia_driver() or "torch" not in installed:
        return Finding("none, so training will use the CPU")
    import torch

    if torch.version.cuda is None:
        reinstall = pip_command("install", "--force-reinstall", f"torch=={installed['torch'].public}")
        return Finding("torch is a CPU-only build", reinstall)
    if not torch.cuda.is_available():
        return Finding(f"the NVIDIA driver cannot run CUDA {torch.version.cuda}", "sudo ubuntu-drivers install")
    cards = ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    if torchrec_fault(installed, has_driver=True):
        return Finding(f"{cards}. FBGEMM was not tried on them")
    if errors := _errors_of("-m", "rec_spark.training.recommenders.kernels"):
        *_, fault, remedy = ["FBGEMM crashed on a GPU", *errors]
        return Finding(fault, remedy)
    return Finding(f"{cards}. FBGEMM runs on each")


def _errors_of(*arguments: str) -> list[str]:
    """Run Python in a subprocess, since a mismatched build can crash it. Return its last lines if it fails."""
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    return (process.stderr.strip().splitlines() or ["it crashed"]) if process.returncode else []
