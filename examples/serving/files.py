"""A checkpoint's files, from the Hugging Face Hub or a folder."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class ModelError(Exception):
    """The model cannot be found or read, or is not one that this example runs."""


def fetch(model: str, *patterns: str) -> Path:
    """The folder that holds those of these files that the model has, downloaded if need be."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{model} is not a folder, and downloading it failed. "
            f"Check the name, or pass --random-weights to run offline.\n{error}"
        ) from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Requires a file, and blames it for whatever fails in the block."""
    if not path.exists():
        raise ModelError(f"{path.parent} has no {path.name}; expected a Hugging Face checkpoint.")
    try:
        yield path
    except ModelError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(f"cannot read {path}: {reason}") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, which is empty if there is no such file."""
    if not path.exists():
        return {}
    with reading(path):
        settings = json.loads(path.read_bytes())
        if not isinstance(settings, dict):
            raise ValueError("expected a JSON object")
    return settings
