import sys
from pathlib import Path

import pytest

from vitforge.data.decoding import decode
from vitforge.data.folders import ImageFile, draw_sample, find_images, walk_images
from vitforge.errors import ReadError


def test_each_real_folder_is_listed_once_under_its_own_name(tmp_path):
    root = tmp_path / "set"
    for name in ("set/b/x.png", "set/c/y.png", "elsewhere/z.png", "beside.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {"a": "set/c", "b/to_c": "set/c", "c/to_b": "set/b", "c/up": ".", "d": "elsewhere"}
    for link, target in (links | {"e": "elsewhere"}).items():
        (root / link).symlink_to(tmp_path / target)
    assert find_images(root) == [root / "b/x.png", root / "c/y.png", root / "d/z.png"]


@pytest.mark.parametrize("target", ["gone", "cats"])
def test_dead_folder_link_is_named(tmp_path, caplog, target):
    (tmp_path / "a.png").touch()
    (link := tmp_path / "cats").symlink_to(tmp_path / target)
    assert find_images(tmp_path) == [tmp_path / "a.png"]
    assert f"{link} is a dead link" in caplog.text
    assert link in walk_images(tmp_path)
    with pytest.raises(ReadError, match="cats cannot be read"):
        decode(link)


def test_sampling_is_linear_with_many_classes_and_one_large():
    def lines_run(count):
        labels = [*range(count), *[0] * count]
        files = [ImageFile(Path(f"absent/{n}.png"), label) for n, label in enumerate(labels)]
        lines, before = 0, sys.gettrace()

        def tally(*_):
            nonlocal lines
            lines += 1
            return tally

        sys.settrace(tally)
        try:
            assert len(draw_sample(files, None)) == 2 * count
        finally:
            sys.settrace(before)
        return lines

    assert lines_run(800) < 4.2 * lines_run(200)
