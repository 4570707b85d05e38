"""The manual's snippets run, its links lead somewhere, and it names the whole public interface."""

import inspect
import pathlib
import re

import pytest

import jaxkv

ROOT = pathlib.Path(__file__).parents[2]
PAGES = {
    page.name: page
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
}


def snippets(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", [name for name in PAGES if snippets(name)])
def test_snippets_run_in_order(name):
    assert any("assert" in snippet for snippet in snippets(name))
    exec(compile("\n".join(snippets(name)), name, "exec"), {})


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("name", ["architecture.md", "CONTRIBUTING.md"])
def test_named_files_exist(name):
    """A path starts at the root. A bare file name may be in any folder of `cc` or `tests`."""
    words = re.findall(r"`([\w./]+)`", PAGES[name].read_text())
    paths = [x for x in words if "/" in x]
    assert paths
    assert not [x for x in paths if not (ROOT / x).exists()]
    names = {x.name for folder in ("cc", "tests") for x in (ROOT / folder).rglob("*")}
    assert not {x for x in words if re.fullmatch(r"\w+\.(py|h|cc|cu)", x)} - names


def test_the_api_page_has_every_call_of_sparse():
    text = PAGES["api.md"].read_text()
    for name in filter(str.islower, jaxkv.sparse.__all__):
        shown = re.findall(rf"\| `(?:sparse\.)?{name}\((.*?)\)`", text)
        names = [re.findall(r"(?:^|, )(\w+)", x) for x in shown]
        assert list(inspect.signature(getattr(jaxkv.sparse, name)).parameters) in names, name


def test_the_api_page_has_every_name_and_its_arguments():
    text = PAGES["api.md"].read_text()
    for name in set(jaxkv.__all__) - {"__version__", "Cache"}:
        value = getattr(jaxkv, name)
        assert f"`{name}" in text
        if callable(value) and value is not jaxkv.SlowPathWarning:
            (shown,) = re.findall(rf"\| `{name}\((.*?)\)`", text)
            names = re.findall(r"(?:^|, )\*?(\w+)", shown)
            assert names == list(inspect.signature(value).parameters), name


def test_the_api_page_has_every_method_of_the_block_pool():
    text, pool = PAGES["api.md"].read_text(), jaxkv.prefix.BlockPool
    for name in (x for x in dir(pool) if not x.startswith("_") and callable(getattr(pool, x))):
        (shown,) = re.findall(rf"\| `{name}\((.*?)\)`", text)
        names = ["self", *re.findall(r"(?:^|, )(\w+)", shown)]
        assert names == list(inspect.signature(getattr(pool, name)).parameters), name


def test_the_guide_lists_every_custom_call():
    listed = re.findall(r"`(jaxkv_\w+)`", PAGES["guide.md"].read_text())
    assert set(listed) >= set(jaxkv.build_info()["ffi_targets"])
