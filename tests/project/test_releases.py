"""No released public name, argument or stored byte changes."""

import runpy
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"


def test_every_release_is_kept():
    records = list(DATA.glob("release_*.txt"))
    promised = {line for path in records for line in path.read_text().splitlines()}
    assert records
    assert not promised - set(runpy.run_path(str(DATA / "record_release.py"))["lines"]())
