import json

import pytest

from vitforge.data.classes import Classes, read_classes
from vitforge.errors import InputError


def read(folder, text, count):
    (path := folder / "classes.txt").write_bytes(text.encode())
    return read_classes(path, count)


def test_class_file_with_synsets_bom_and_quotes(tmp_path):
    (path := tmp_path / "c.txt").write_bytes(
        '\ufeffn01440764 tench\r\n\r\n"n02012849 a, b"\r\n'.encode()
    )
    assert read_classes(path, 2) == Classes(("tench", "a, b"), ("n01440764", "n02012849"))
    with pytest.raises(InputError, match="2 names, but the model has 7"):
        read_classes(path, 7)


@pytest.mark.parametrize(
    "text",
    [
        "cat\nsea\u00a0lion\n",
        "0 cat\n1 sea lion",
        'index;name\n1;"sea lion"\n0;cat\n',
        "0\tcat\n1: sea lion",
        "name,index\nsea lion,1\ncat,0",
        '["cat",\n"sea lion"]',
        "{1: 'sea lion',\n 0: 'cat'}",
        '{"sea lion": 1, "cat": 0}',
        "# Our classes\nNAMES = (\n    'cat',\n    'sea lion',\n)\n",
        "cat,,\nsea lion,,\n,,",
    ],
)
def test_class_files_as_people_save_them(tmp_path, text):
    (path := tmp_path / "c.txt").write_bytes(text.encode())
    assert read_classes(path, 2).names == ("cat", "sea lion")


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_imagenet_class_index(tmp_path, indent):
    text = json.dumps({0: ["n01440764", "tench"], 1: ["n01443537", "goldfish"]}, indent=indent)
    assert read(tmp_path, text, 2) == Classes(("tench", "goldfish"), ("n01440764", "n01443537"))


@pytest.mark.parametrize(
    "names",
    [
        ("1 person", "0 people", "2 people"),
        ("0 people", "1 person", "2 people"),
        ("1 star", "2 stars", "3 stars"),
        ("1:00", "0:00", "2:00"),
        ("2", "0", "1"),
        ("[other]", "(none)", "cat"),
    ],
)
def test_names_that_look_like_syntax_are_unchanged(tmp_path, names):
    assert read(tmp_path, "\n".join(names), 3).names == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{0: 'cat',\n1: 'dog'", "cannot be parsed"),
        ('{"id": 0, "name": "cat"}\n{"id": 1, "name": "dog"}', "cannot be parsed"),
        ('[{"id": 1},\n{"id": 0}]', "not a class name"),
        ("{'cat',\n'dog'}", "a set"),
        ('{"1": "cat",\n"2": "dog"}', "neither its keys nor its values"),
        ("1,cat\n2,dog", "not 0 to 1"),
        ("id,name,kind\n0,cat,pet\n1,dog,pet", "more columns"),
        ("0,cat\n0,dog", "not 0 to 1"),
        ('["cat",\n"dog", "eel"]', "lists 3 names"),
    ],
)
def test_unclear_class_files_are_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text, 2)
