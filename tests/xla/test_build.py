"""What a build reports, and how it refuses a machine that it cannot serve."""

import importlib.resources
import types

import jax
import pytest
from helpers import make
from reference import Spec

import jaxkv
from jaxkv._xla import native as _native


def lower_for_cuda(rng):
    cache, _ = make(rng, Spec(), 2)
    return jax.jit(jaxkv.zero_blocks).trace(cache, [0]).lower(lowering_platforms=("cuda",))


def test_a_build_without_cuda_says_how_to_get_it(rng, monkeypatch):
    monkeypatch.setattr(_native, "_cuda", None)
    with pytest.raises(RuntimeError, match=r"built without CUDA.*JAXKV_CUDA=ON pip install"):
        lower_for_cuda(rng)


def test_a_gpu_that_is_too_old_is_named(rng, monkeypatch):
    build = types.SimpleNamespace(architectures="80-real 90", require_driver=lambda: None)
    card = types.SimpleNamespace(device_kind="Tesla T4", compute_capability="7.5")
    monkeypatch.setattr(_native, "_cuda", build)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    with pytest.raises(RuntimeError, match=r"Tesla T4 has compute capability 7.5.*8.0 or newer"):
        lower_for_cuda(rng)


def test_the_package_is_typed():
    assert importlib.resources.files("jaxkv").joinpath("py.typed").is_file()
