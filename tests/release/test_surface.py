"""docs/reference/compatibility.md lists what the code has, and no release's surface has shrunk."""

import copy

import pytest

from tests.release import archive, page, surface


@pytest.fixture(scope="module")
def current():
    return surface.describe()


def test_the_page_lists_the_surface(current):
    assert all(current.values()) and all(current[surface.FORMATS].values())
    assert page.PATH.read_text() == page.text(current), "run `python -m tests.release.page`"


@pytest.mark.parametrize("version", archive.RELEASES)
def test_all_that_a_release_made_public_is_kept(current, version):
    assert not list(surface.lost(archive.read_json(version, archive.SURFACE), current))


@pytest.mark.parametrize(
    ("title", "name", "change", "is_loss"),
    [
        ("Python", "thor_trt.load", lambda items: items[::-1], True),
        ("Python", "thor_trt.load", lambda items: [*items, "*", "new=None"], False),
        ("Python", "thor_trt.write_mp4", lambda items: None, True),
        ("Commands", "thor-trt chat", lambda items: items[:-1], True),
        ("Tactics", "FusedMoe", lambda items: [x.replace("1 ", "7 ") for x in items], True),
        (
            "Plugins and their attributes",
            "FusedLinear",
            lambda items: [f"{x}|new" for x in items],
            False,
        ),
    ],
)
def test_a_loss_is_seen_and_an_addition_is_not(current, title, name, change, is_loss):
    later = copy.deepcopy(current)
    later[title][name] = change(later[title][name])
    assert any(surface.lost(current, later)) == is_loss


@pytest.mark.parametrize(
    ("name", "now", "is_loss"),
    [
        ("thor_trt.WanPipeline.__call__", "negative_prompt=None", False),
        ("thor_trt.WanPipeline.__call__", "negative_prompt='blurry'", True),
        ("thor_trt.load", "negative_prompt=None", True),
    ],
)
def test_only_a_listed_change_of_a_default_is_admitted(name, now, is_loss):
    old, new = ({surface.PYTHON: {name: [item]}} for item in ("negative_prompt=''", now))
    assert any(surface.lost(old, new)) == is_loss
