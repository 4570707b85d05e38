"""Devices, markers and Hypothesis profiles. The suite runs on JAX's default back end."""

import importlib
import os
import zlib

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# Mesh tests use these CPU devices, also beside a GPU.
jax.config.update("jax_num_cpu_devices", 8)

pytest.register_assert_rewrite(
    "attention_helpers", "helpers", "latent_helpers", "pages_helpers", "server_model"
)

settings.register_profile(
    "quick",
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=100)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if JAX finds no GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "large: needs gigabytes, a long time or most of the card")
    config.addinivalue_line("markers", "long_context: attends to too much for racecheck")
    config.addinivalue_line("filterwarnings", "ignore::jaxkv.SlowPathWarning")


def pytest_runtest_setup(item):
    if jax.default_backend() == "gpu":
        return
    if item.config.getoption("--require-gpu"):
        pytest.exit("--require-gpu was given, but JAX found no GPU", returncode=1)
    if item.get_closest_marker("gpu"):
        pytest.skip("needs a GPU")


@pytest.fixture
def delayed_forks():
    """Has the CPU back end run a forked move at its join, where it would run it at its fork."""
    cpu = importlib.import_module("jaxkv._cpu")
    cpu.delay_forks(True)
    yield
    assert cpu.delay_forks(False) == 0, "a forked move was never joined"


@pytest.fixture
def small_stages(monkeypatch):
    """Has every copy within a cache look for overlap, and stage one layer at a time."""
    monkeypatch.setattr("jaxkv._moves.execute.STAGE_BYTES", 1)


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
