"""The package's imports run one way, and JAX's unstable names stay in one file."""

import ast
import pathlib
import re

import pytest

PACKAGE = pathlib.Path(__file__).parents[2] / "jaxkv"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}
# A folder or module may import itself, and those on the lines above its own.
LEVELS = [
    {"layouts", "formats"},
    {"_cache"},
    {"_xla", "_prefix"},
    {"_moves"},
    {"_tokens"},
    {"_attention", "_pages", "_rotate", "_sparse"},
    {"pages", "prefix", "sparse", "testing"},
    {"__init__"},
]
UNSTABLE = re.compile(r"partial_eval\b|primitive_batchers|axis_context|effects=|jax\._src")


def imported_by(name, source):
    """The package's folders and top-level modules that the file `name` imports from."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parents = ["jaxkv", *name.split("/")][: -getattr(node, "level", 0)]
            for alias in node.names:
                dotted = ".".join(filter(None, [*parents, getattr(node, "module", ""), alias.name]))
                package, part, *_ = *dotted.split("."), "__init__"
                if package == "jaxkv":
                    yield part if any(part in level for level in LEVELS) else "__init__"


def wrong_way(name, source):
    own = name.split("/")[0].removesuffix(".py")
    (height,) = [at for at, level in enumerate(LEVELS) if own in level]
    return set(imported_by(name, source)).difference({own}, *LEVELS[:height])


@pytest.mark.parametrize("name", SOURCES)
def test_imports_run_one_way(name):
    assert not wrong_way(name, SOURCES[name].read_text())


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from jaxkv import formats, sparse", "sparse"),
        ("from jaxkv import store", "__init__"),
        ("import jaxkv", "__init__"),
        ("from .._attention import plan", "_attention"),
        ("def f():\n    import jaxkv._attention.plan", "_attention"),
    ],
)
def test_the_check_finds_a_planted_import(source, found):
    assert wrong_way("_sparse/hot.py", source) == {found}


def test_unstable_names_of_jax_are_in_one_file():
    users = [name for name, path in SOURCES.items() if UNSTABLE.search(path.read_text())]
    assert users == ["_xla/unstable.py"]
