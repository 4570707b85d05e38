"""Loads the compiled back ends and registers their handlers with XLA."""

import importlib
import importlib.util
import re
from typing import Any

import jax

if not importlib.util.find_spec("jaxkv._cpu"):
    raise ImportError("jaxkv's compiled modules are missing; run `pip install .` in its checkout")

_cpu = importlib.import_module("jaxkv._cpu")
_cuda = importlib.util.find_spec("jaxkv._cuda") and importlib.import_module("jaxkv._cuda")

__version__: str = _cpu.version

for _platform, _module in (("cpu", _cpu), ("CUDA", _cuda)):
    for _name, _handler in _module.handlers.items() if _module else ():
        jax.ffi.register_ffi_target(_name, _handler, platform=_platform)


def build_info() -> dict[str, Any]:
    """This build's `version`, `backends`, `cuda_architectures`, `ffi_version` and `ffi_targets`."""
    return {
        "version": __version__,
        "backends": ("cpu", "cuda") if _cuda else ("cpu",),
        "cuda_architectures": tuple(_cuda.architectures.split()) if _cuda else (),
        "ffi_version": _cpu.ffi_version,
        "ffi_targets": tuple(sorted((_cuda or _cpu).handlers)),
    }


def require_cuda(devices: list[Any]) -> None:
    """Raises unless this build can run on these devices, before a donated cache is at stake."""
    if not _cuda:
        raise RuntimeError(
            "this jaxkv was built without CUDA, so it cannot run on a GPU; reinstall it with "
            "`JAXKV_CUDA=ON pip install --force-reinstall --no-deps .` in its checkout"
        )
    _cuda.require_driver()
    oldest = min(map(int, re.findall(r"\d+", _cuda.architectures)))
    for device in devices:
        if float(getattr(device, "compute_capability", "inf")) * 10 < oldest:
            raise RuntimeError(
                f"{device.device_kind} has compute capability {device.compute_capability}, and "
                f"this build of jaxkv needs {oldest / 10} or newer"
            )
