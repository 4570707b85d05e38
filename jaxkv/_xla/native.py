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
    built = _cuda.architectures.split()
    for device in devices:
        capability = getattr(device, "compute_capability", None)
        if capability and not any(_serves(x, round(float(capability) * 10)) for x in built):
            oldest = min(map(int, re.findall(r"\d+", _cuda.architectures))) / 10
            raise RuntimeError(
                f"{device.device_kind} has compute capability {capability}, and this build of "
                + (
                    f"jaxkv needs {oldest} or newer"
                    if float(capability) < oldest
                    else f"jaxkv has code for {', '.join(built)} only; reinstall it with "
                    "JAXKV_CUDA_ARCHITECTURES=native"
                )
            )


def _serves(architecture: str, gpu: int) -> bool:
    """Machine code runs within one major version, and PTX on any newer GPU too."""
    number = int(re.findall(r"\d+", architecture)[0])
    suffix = architecture.removeprefix(str(number))
    if suffix.startswith("a"):
        return gpu == number
    return gpu >= number and (suffix in ("", "-virtual") or gpu // 10 == number // 10)
