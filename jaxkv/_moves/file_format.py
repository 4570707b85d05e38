"""The stored format of saved blocks: a safetensors file of bytes, with a header and checksums.

docs/prefix.md describes it. Later releases must read every version that was ever written.
"""

import contextlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

VERSION = "1"
VERSION_KEY = "jaxkv_blocks"


def library() -> Any:
    try:
        import safetensors.numpy
    except ImportError as error:
        raise ImportError(
            "save_blocks and load_blocks need safetensors; pip install 'jaxkv[files]'"
        ) from error
    return safetensors


def write(path: Path, header: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
    """Writes contiguous uint8 tensors. The file appears whole or not at all."""
    safetensors = library()
    checksums = {name: zlib.crc32(x.data) for name, x in tensors.items()}
    text = json.dumps({**header, "crc32": checksums})
    metadata = {VERSION_KEY: VERSION, "header": text, "header_crc32": _checksum(text)}
    with _replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(tensors, str(temporary), metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A new file beside `path`, which takes its place once it is on the disk."""
    path = path.resolve()  # A link stays, and leads to the new file.
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}, which is not a regular file")
    temporary = path.with_name(f".jaxkv-{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        if path.exists():
            shutil.copymode(path, temporary)
        mode = temporary.stat().st_mode
        yield temporary
        temporary.chmod(mode)  # safetensors may have put a private file in its place.
        _sync(temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every file system can sync a directory.
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Reader:
    """An open file with a sound header. Read each tensor once, in order, and then `verify` it."""

    def __init__(self, path: Path, file: Any) -> None:
        self._path, self._file = path, file
        metadata = file.metadata() or {}
        if VERSION_KEY not in metadata:
            raise ValueError(f"{path} is a safetensors file, but not one that save_blocks wrote")
        if metadata[VERSION_KEY] != VERSION:
            raise ValueError(
                f"{path} has format version {metadata[VERSION_KEY]}, and this jaxkv reads version "
                f"{VERSION}; upgrade jaxkv"
            )
        if _checksum(metadata.get("header", "")) != metadata.get("header_crc32"):
            raise _corrupted(path, "its header fails its checksum")
        self.header: dict[str, Any] = json.loads(metadata["header"])
        self._checksums: dict[str, int] = {}

    def expect(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Checks that the file has just these tensors."""
        names = self._file.keys()
        parts = {name: self._file.get_slice(name) for name in names}
        found = {name: (x.get_dtype(), tuple(x.get_shape())) for name, x in parts.items()}
        if found != {name: ("U8", shape) for name, shape in shapes.items()}:
            raise _corrupted(self._path, f"its tensors do not fit its header: {found}")

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        data = self._file.get_slice(name)[rows]
        self._checksums[name] = zlib.crc32(data, self._checksums.get(name, 0))
        return data

    def verify(self) -> None:
        """Checks the tensors that have been read."""
        for name, checksum in self._checksums.items():
            if checksum != self.header["crc32"][name]:
                raise _corrupted(self._path, f"its tensor {name!r} fails its checksum")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Reader]:
    safetensors = library()
    path.open("rb").close()  # For Python's own errors, which tell a missing file from a locked one.
    try:
        with safetensors.safe_open(str(path), framework="np") as file:
            yield Reader(path, file)
    except safetensors.SafetensorError as error:
        raise _diagnose(path, error) from error


def _diagnose(path: Path, error: Exception) -> ValueError:
    """Why safetensors refused a file: it starts with the length of a JSON object, in 8 bytes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(9)
        if len(start) == 9 and (start[8:] != b"{" or any(start[4:8])):
            return ValueError(f"{path} is not a safetensors file, or its start is corrupted")
        needed = max(8 + int.from_bytes(start[:8], "little"), 9)
        if needed <= size:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                entries = json.loads(b"{" + file.read(needed - 9))
                entries.pop("__metadata__", None)
                needed += max(entry["data_offsets"][1] for entry in entries.values())
    if size < needed:
        return ValueError(f"{path} is too short, with {size} bytes: it is truncated or corrupted")
    return _corrupted(path, str(error))


def _corrupted(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is corrupted: {reason}")


def _checksum(text: str) -> str:
    return str(zlib.crc32(text.encode()))
