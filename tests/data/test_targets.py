"""Labels that are not one class: sets of classes, numbers and masks."""

import numpy as np
import pytest
from PIL import Image

from vitforge.data.classes import Classes
from vitforge.data.folders import draw_sample
from vitforge.data.label_masks import MaskNumbering, images_with_masks, read_mask
from vitforge.data.label_numbers import images_with_numbers
from vitforge.data.label_sets import images_with_label_sets
from vitforge.errors import InputError
from vitforge.options import LabelOptions

PETS = Classes(("cat", "dog", "guinea pig"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for shade, name in enumerate("abc"):
        Image.new("RGB", (3, 2), (90 * shade, 0, 0)).save(tmp_path / "images" / f"{name}.jpg")
    return tmp_path / "images"


def targets(read, folder, classes, text, **options):
    (file := folder.parent / "labels.csv").write_text(text, "utf-8-sig")
    return [each.target for each in read(folder, classes, file, LabelOptions(**options))]


@pytest.mark.parametrize(
    "text",
    [
        "image,tags\na.jpg,cat dog\nb.jpg,\nc.jpg,guinea_pig",
        'image,fold,labels\na.jpg,1,"cat, dog"\nb.jpg,2,\nc.jpg,1,Guinea pig',
        "image,labels\na.jpg,cat,dog\nb.jpg\nc.jpg,guinea pig",
        "image;label\na;cat|dog\nb;\nc;guinea pig",
        "a.jpg,cat;dog\nb.jpg,\nc.jpg,guinea pig",
        "a.jpg 0 1\nb.jpg\nc.jpg 2",
        "a.jpg 1 1 0\nb.jpg 0 0 0\nc.jpg 0 0 1",
        "a.jpg,cat\na.jpg,dog\nb.jpg,\nc.jpg,guinea pig",
        ",file,dog,fold,guinea pig,cat\n0,a.jpg,1E+00,3,0,1.0\n"
        "1,b.jpg,0,4,0,0\n2,c.jpg,FALSE,5,TRUE,0",
        "file,y\na.jpg,\"['cat', 'dog']\"\nb.jpg,[]\nc.jpg,['guinea pig']",
        "file,y\na.jpg,[1. 1. 0.]\nb.jpg,[0. 0. 0.]\nc.jpg,[0. 0. 1.]",
        '{"a.jpg": ["cat", "dog"], "b.jpg": [], "c.jpg": ["guinea pig"]}',
        '{"file_name": "a.jpg", "labels": [0, 1]}\n{"file_name": "b.jpg", "labels": []}\n'
        '{"file_name": "c.jpg", "labels": [2]}',
    ],
)
def test_label_sets_as_people_write_them(folder, text):
    assert targets(images_with_label_sets, folder, PETS, text) == [{0, 1}, set(), {2}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,cat,dog\na.jpg,1,0", "no column is headed 'guinea pig'"),
        ("file,cat,dog,guinea pig\na.jpg,1,-1,0", "line 2: '-1' is neither"),
        ("a.jpg,cat bird", "'bird' is not a class"),
        ("a.jpg 1 0 0\nb.jpg 1 0", "line 1: it has 3 flags"),
        ("file,labels\na.jpg,\nb.jpg,", "no row has a label"),
        ("a.jpg 1 3", "class 3 does not exist"),
    ],
)
def test_label_sets_that_cannot_be_read(folder, text, message):
    with pytest.raises(InputError, match=message):
        targets(images_with_label_sets, folder, PETS, text)


@pytest.mark.parametrize(
    "text",
    ["a.jpg 1\nb.jpg 0", "file,fold,crack\na.jpg,0,yes\nb.jpg,1,no", "a.jpg,crack\nb.jpg,ok"],
)
def test_one_logits_labels(folder, text):
    assert targets(images_with_label_sets, folder, Classes(("crack",)), text) == [{0}, set(), None]


@pytest.mark.parametrize(
    ("name", "yes", "no"), [("crack", "crack", "ok"), ("0", "1", "0"), ("0", "dog", "cat")]
)
def test_one_logits_folders(folder, name, yes, no):
    for file, place in (("a.jpg", yes), ("b.jpg", no)):
        (folder / place).mkdir()
        (folder / file).rename(folder / place / file)
    found = images_with_label_sets(folder, Classes((name,)), None, LabelOptions())
    assert {x.path.stem: x.target for x in found} == {"a": {0}, "b": set(), "c": None}


@pytest.mark.parametrize(
    "text",
    [
        "file,weight,fold,age\na.jpg,1200.5,1,-3\nb.jpg,4e-1,2,7",
        "file;age;weight\na.jpg;\u22123;1.200,5\nb.jpg;7,0;0,4",
        'a.jpg,-3,"1,200.5"\nb.jpg,+7,.4',
        "file weight age\na.jpg 1200.5 -3\nb.jpg 0.4 7",
        '{"a.jpg": [-3, 1200.5], "b.jpg": [7, 0.4]}',
    ],
)
def test_numbers_as_people_write_them(folder, text):
    found = targets(images_with_numbers, folder, Classes(("age", "weight")), text)
    assert found == [(-3, 1200.5), (7, 0.4), None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg;1,234\nb.jpg;5", "decimals or thousands"),
        ("a.jpg;1.5\nb.jpg;2,5", "line 2: '2,5' is not a number"),
        ("a.jpg,nan", "not a number"),
        ("a.jpg,1e999", "not a number"),
        ("file,age,fold\na.jpg,3,1", "--label-column"),
        ("a.jpg,3\na.jpg,4", "another label"),
    ],
)
def test_numbers_that_cannot_be_read(folder, text, message):
    with pytest.raises(InputError, match=message):
        targets(images_with_numbers, folder, Classes.numbered(1), text)


def masks(folder, image, classes=3, reduce_labels=False):
    (place := folder.parent / "masks").mkdir(exist_ok=True)
    image.save(place / "a.png")
    numbering = MaskNumbering(classes, 255, reduce_labels)
    first, *others = images_with_masks(folder.parent, numbering, place, LabelOptions())
    assert [each.target for each in others] == [None, None]
    return read_mask(first.target, first.path, numbering).ravel().tolist()


def grey(*values, kind=np.uint8):
    return Image.fromarray(np.array(values, kind).reshape(2, 3))


def test_masks_of_each_kind(folder):
    plain = grey(0, 1, 2, 255, 1, 0)
    (coloured := plain.copy()).putpalette(np.random.default_rng(0).bytes(768))
    for image in (plain, coloured, plain.convert("RGB"), grey(0, 1, 2, 255, 1, 0, kind=np.uint16)):
        assert masks(folder, image) == [0, 1, 2, 3, 1, 0]
    assert masks(folder, grey(0, 1, 3, 255, 2, 0), reduce_labels=True) == [3, 0, 2, 3, 1, 3]
    white = grey(0, 255, 0, 0, 0, 255)
    assert masks(folder, white, 2) == masks(folder, white.convert("1"), 2) == [0, 1, 0, 0, 0, 1]
    assert masks(folder, grey(0, 255, 1, 0, 0, 0), 2) == [0, 2, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (Image.new("RGB", (3, 2), "red"), "colour picture"),
        (grey(0, 1, 2, 3, 0, 0), "--reduce-labels"),
        (grey(0, 1, 2, 99, 0, 0), "value 99.*--ignore-index"),
        (Image.new("L", (2, 3)), "is 2x3, but .* is 3x2"),
    ],
)
def test_masks_that_cannot_be_read(folder, image, message):
    with pytest.raises(InputError, match=message):
        masks(folder, image)


def test_a_mask_is_not_shared_by_two_images(folder):
    (folder / "more").mkdir()
    (folder / "b.jpg").rename(folder / "more" / "a.jpg")
    with pytest.raises(InputError, match="could be the mask of"):
        masks(folder, grey(*[0] * 6))


def test_a_samples_key_changes_with_its_targets(folder):
    def key(read, *arguments):
        return draw_sample(read(folder, *arguments, LabelOptions()), None).key

    keys, file = set(), folder.parent / "labels.csv"
    for value in (0, 1):
        file.write_text(f"a.jpg,{value}")
        masks(folder, grey(*[value] * 6))
        keys.add(key(images_with_numbers, Classes.numbered(1), file))
        keys.add(key(images_with_label_sets, PETS, file))
        keys.add(key(images_with_masks, MaskNumbering(3, 255, False), folder.parent / "masks"))
    assert len(keys) == 6
