"""Each spelling of JAXKV_CUDA_ARCHITECTURES becomes a list that nvcc and the loader both take."""

import pathlib
import shutil
import subprocess
import sysconfig
import types

import pytest

from jaxkv._xla import native

SCRIPT = pathlib.Path(__file__).parents[2] / "cmake" / "architectures.cmake"
# The `test` extra puts one in this environment, which need not be activated.
CMAKE = shutil.which("cmake", path=sysconfig.get_path("scripts")) or shutil.which("cmake")
GPU_CODES = (75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121)  # in CUDA 13.0's order
NO_GPU = "No CUDA devices found.-real"  # what CMake then detects
DEFAULT = "80-real;89-real;90;100-real;120-real"

pytestmark = pytest.mark.skipif(not CMAKE, reason="needs cmake")


@pytest.fixture
def configure(tmp_path):
    """Runs the script as CMakeLists.txt does. Gives its list and its warnings."""
    nvcc, main = tmp_path / "nvcc", tmp_path / "main.cmake"
    codes = " ".join(map(str, GPU_CODES))
    nvcc.write_text(f'#!/bin/sh\n[ "$*" = --list-gpu-code ] && printf "sm_%s\\n" {codes}\n')
    nvcc.chmod(0o755)
    main.write_text(
        "cmake_minimum_required(VERSION 3.24)\n"
        'include("${SCRIPT}")\n'
        'message(STATUS "${JAXKV_CUDA_ARCHITECTURES}")\n'
    )

    def configure(given, detected):
        variables = {
            "SCRIPT": SCRIPT,
            "CMAKE_CUDA_COMPILER": nvcc,
            "CMAKE_CUDA_ARCHITECTURES_NATIVE": detected,
            "JAXKV_CUDA_ARCHITECTURES": given,
        }
        command = [CMAKE, *(f"-D{name}={x}" for name, x in variables.items()), "-P", main]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()[-1].removeprefix("-- "), " ".join(result.stderr.split())

    return configure


def card(capability):
    return types.SimpleNamespace(device_kind="A card", compute_capability=capability)


@pytest.mark.parametrize(
    ("given", "detected", "expected"),
    [
        ("", NO_GPU, DEFAULT),
        ("", "86-real", DEFAULT),
        ("native", "90-real", "90-real"),
        ("native", "86-real;120-real", "86-real;120-real"),
        ("native", "75-real;90-real", "90-real"),
        ("all-major", NO_GPU, "80-real;90-real;100-real;110-real;120"),
        ("all", NO_GPU, "-real;".join(map(str, sorted(GPU_CODES)[1:]))),
        ("80-real;90", "86-real", "80-real;90"),
        ("90a", NO_GPU, "90a"),
    ],
)
def test_each_spelling(configure, monkeypatch, given, detected, expected):
    assert configure(given, detected) == (expected, "")

    names = expected.replace(";", " ")
    build = types.SimpleNamespace(architectures=names, require_driver=lambda: None)
    monkeypatch.setattr(native, "_cuda", build)
    native.require_cuda([card(f"{expected[0]}.{expected[1]}")])
    with pytest.raises(RuntimeError, match=r"has compute capability 7\.5"):
        native.require_cuda([card("7.5")])


@pytest.mark.parametrize("detected", [NO_GPU, "", "75-real"])
def test_native_without_a_usable_gpu_warns_and_builds_the_default(configure, detected):
    architectures, warnings = configure("native", detected)
    assert architectures == DEFAULT
    assert "is native, but there is no GPU" in warnings
