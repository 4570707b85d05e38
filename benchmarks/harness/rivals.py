"""Keeps a rival's failure from costing a row its own time."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def try_rival(measure: Callable[..., T], *arguments: Any) -> T | None:
    """`measure(*arguments)`. If it raises, prints why and gives None, which is "not measured"."""
    try:
        return measure(*arguments)
    except Exception:
        traceback.print_exc(limit=-4)
        return None
