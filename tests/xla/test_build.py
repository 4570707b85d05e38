"""What a build reports, and how it refuses a machine that it cannot serve."""

import importlib.resources
import types

import jax
import pytest
from helpers import make
from reference import Spec

import jaxkv
from jaxkv._xla import native


def lower_for_cuda(rng):
    cache, _ = make(rng, Spec(), 2)
    return jax.jit(jaxkv.zero_blocks).trace(cache, [0]).lower(lowering_platforms=("cuda",))


def test_a_build_without_cuda_says_how_to_get_it(rng, monkeypatch):
    monkeypatch.setattr(native, "_cuda", None)
    with pytest.raises(RuntimeError, match=r"built without CUDA.*JAXKV_CUDA=ON pip install"):
        lower_for_cuda(rng)


def test_a_gpu_that_is_too_old_is_named(rng, monkeypatch):
    build = types.SimpleNamespace(architectures="80-real 90", require_driver=lambda: None)
    card = types.SimpleNamespace(device_kind="Tesla T4", compute_capability="7.5")
    monkeypatch.setattr(native, "_cuda", build)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    with pytest.raises(RuntimeError, match=r"Tesla T4 has compute capability 7.5.*8.0 or newer"):
        lower_for_cuda(rng)


@pytest.mark.parametrize(
    ("built", "served", "refused"),
    [
        ("90-real", ["9.0"], ["8.9", "10.0"]),
        ("90a", ["9.0"], ["12.0"]),
        ("80-real 100f", ["8.0", "8.9", "10.3"], ["9.0", "12.0"]),
        ("86-real 90", ["8.7", "9.0", "12.1"], ["8.0"]),
    ],
)
def test_a_gpu_without_code_is_refused_before_it_runs(monkeypatch, built, served, refused):
    def require(capability):
        card = types.SimpleNamespace(device_kind="card", compute_capability=capability)
        native.require_cuda([card])

    build = types.SimpleNamespace(architectures=built, require_driver=lambda: None)
    monkeypatch.setattr(native, "_cuda", build)
    for capability in served:
        require(capability)
    for capability in refused:
        with pytest.raises(RuntimeError, match=f"compute capability {capability}"):
            require(capability)


def test_the_package_is_typed():
    assert importlib.resources.files("jaxkv").joinpath("py.typed").is_file()
