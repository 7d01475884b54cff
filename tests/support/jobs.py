"""Inputs and outputs of offline jobs."""

import json
from pathlib import Path

import pytest


def many_images(images, folder, count):
    """Links to `images` in turn, with a bad image every so often."""
    folder.mkdir()
    paths = sorted(images.iterdir())
    for number in range(count):
        if number % 97:
            (folder / f"{number}.png").symlink_to(paths[number % len(paths)])
        else:
            (folder / f"{number}.png").write_text("bad")
    return folder


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


class Shares(list):
    """Equal to within the last digits, which depend on the images that shared a batch."""

    def __eq__(self, other):
        return list(self) == pytest.approx(list(other), abs=1e-5)


def answers(path):
    """Each row's probabilities, by its path."""
    return {row["path"]: Shares(row.get("probabilities", ())) for row in read_rows(path)}


def error_kinds(path):
    return [(row["path"], row.get("error_kind")) for row in read_rows(path)]


def assert_same_rows(rows, expected):
    """A miniature's last digit depends on which images shared its batch."""
    assert len(rows) == len(expected)
    for row, right in zip(rows, expected, strict=True):
        if "probabilities" in right:
            right = right | {"probabilities": pytest.approx(right["probabilities"], abs=1e-5)}
        assert row == right
