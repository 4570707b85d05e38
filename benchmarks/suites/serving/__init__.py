"""The example engine under load. It is no package, so its folder goes on the path."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3] / "examples"))
