"""The CPU kernels for processors other than this one."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness.core.native import compiler
from harness.core.paths import shipped
from tests.support.running import needs_kernels, needs_x86

pytestmark = [pytest.mark.slow, needs_kernels, needs_x86]
ARM_COMPILER = "aarch64-linux-gnu-g++"


@pytest.mark.parametrize("source", ["decoder.cpp", "experts.cpp", "attention.cpp", "copy.cpp"])
@pytest.mark.parametrize("processor", ["haswell", "sapphirerapids", "arm"])
def test_the_kernels_compile_for_other_processors(source, processor, needs, tmp_path):
    command = [ARM_COMPILER] if processor == "arm" else [*compiler(), f"-march={processor}"]
    needs(shutil.which(command[0]), f"{command[0]}: run .ci/packages.sh")
    flags = ["-std=c++17", "-O1", "-fopenmp", "-c", "-o", tmp_path / "kernel.o"]
    flags += ["-DELEMENT=BFloat16", "-DHEAD_DIM=64", "-DV_HEAD_DIM=64"]
    done = subprocess.run([*command, *flags, shipped("kernels") / source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("flags", ["-mno-avx2 -mno-fma -mno-f16c", "-mno-avx"], ids=["8 lanes", "4 lanes"])
def test_the_kernels_are_right_without_avx2(flags):
    """In a process of its own, since a library is loaded once. ARM's vectors have 4 lanes too."""
    engine_tests = Path(__file__).parents[1] / "engine"
    tests = [
        engine_tests / "test_linear.py",
        f"{engine_tests}/test_attention.py::test_the_native_kernels_agree_with_the_reference",
    ]
    environment = os.environ | {"CXX": f"{shlex.join(compiler())} {flags}"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "", *tests], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


def test_arm_s_products_equal_those_of_x86_with_as_many_lanes(needs, tmp_path):
    needs(shutil.which(ARM_COMPILER) and shutil.which("qemu-aarch64"), "ARM's compiler and QEMU: run .ci/packages.sh")

    def products(command, *emulator):
        flags = ["-std=c++17", "-O3", "-static", "-I", shipped("kernels"), "-o", tmp_path / "products"]
        subprocess.run([*command, *flags, Path(__file__).with_name("products.cpp")], check=True)
        return np.array(subprocess.check_output([*emulator, tmp_path / "products"]).split(), float)

    expected = products([*compiler(), "-msse4.1"])
    assert np.abs(expected).mean() > 1
    np.testing.assert_allclose(products([ARM_COMPILER], "qemu-aarch64"), expected, atol=1e-4)
