"""Label tables of many shapes give the right labels or a refusal, and never other labels."""

import csv
import io
import json
import random

from vitforge.data.classes import Classes
from vitforge.data.labels import labelled_images
from vitforge.errors import InputError
from vitforge.options import LabelOptions

IMAGES = 8
CLASS_NAMES = (
    ("ant", "sea lion", "crème, brûlée", "dog"),
    ("0", "1", "2", "3"),
    ("1", "2", "3", "4"),
    ("3", "1", "0", "2"),
    ("1 person", "0 people", "2 people", "crowd"),
)
STEMS = {"numbers": "{}", "padded": "{:03}", "words": "my photo {}"}
DECOYS = ("classifier_guess", "class_name", "target", "fold", "label_noise", "category", "id")


def table(draw, stems, names, truth):
    """A label file's text, and the options that say how it is meant."""
    order = draw.sample(range(IMAGES), IMAGES)
    spelling = draw.choice(["{}.png", "{}.png", "data/set/{}.png", "set\\{}.png", "{}"])
    values = draw.choice(["names", "indices"])
    number = draw.choice(["{}", "{}.0"])
    image, label = (
        draw.choice(["image", "file_name"]),
        draw.choice(["label", "Label", "y", "class"]),
    )
    columns = [
        (image, [spelling.format(stems[i]) for i in order]),
        (label, [names[truth[i]] if values == "names" else number.format(truth[i]) for i in order]),
    ]
    for heading in draw.sample(DECOYS, draw.choice([0, 0, 1, 2])):
        pool = draw.choice([names, range(4), range(IMAGES), ["a note; with, marks\n", ""]])
        columns.append((heading, [draw.choice(pool) for _ in order]))
    draw.shuffle(columns)
    if draw.random() < 0.3:
        columns.insert(0, ("", list(range(IMAGES))))
    headings = [heading for heading, _ in columns]
    rows = list(zip(*(cells for _, cells in columns), strict=True))
    form = draw.choice([",", ",", ";", "\t", "json", "jsonl"])
    if form.startswith("json"):
        records = [dict(zip(headings, row, strict=True)) for row in rows]
        lines = [json.dumps(records, indent=1)] if form == "json" else map(json.dumps, records)
        return "\n".join(lines), LabelOptions(image, label, values)
    above = draw.choice([[], [headings], [headings], [["Our labels"], [], headings]])
    quoting, ending = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), draw.choice(["\n", "\r\n"])
    writer = csv.writer(
        text := io.StringIO(), delimiter=form, quoting=quoting, lineterminator=ending
    )
    writer.writerows([*above, *rows])
    meant = LabelOptions(headings.index(image) + 1, headings.index(label) + 1, values)
    return draw.choice(["", "\ufeff"]) + text.getvalue(), meant


def test_right_labels_or_a_refusal_that_options_settle(tmp_path):
    for kind, stem in STEMS.items():
        (tmp_path / kind).mkdir()
        for index in range(IMAGES):
            (tmp_path / kind / f"{stem.format(index)}.png").touch()
    file, read_unaided = tmp_path / "labels", 0
    for seed in range(1500):
        draw = random.Random(seed)
        kind, names = draw.choice(list(STEMS)), draw.choice(CLASS_NAMES)
        truth = [draw.randrange(4) for _ in range(IMAGES)]
        text, meant = table(draw, [STEMS[kind].format(i) for i in range(IMAGES)], names, truth)
        file.write_bytes(text.encode())
        arguments = (tmp_path / kind, Classes(names), file)
        assert [each.label for each in labelled_images(*arguments, meant)] == truth, text
        try:
            found = labelled_images(*arguments)
        except InputError as error:
            assert "Choose with --" in str(error) or "--label-column" in str(error), text
        else:
            assert [each.label for each in found] == truth, text
            read_unaided += 1
    assert read_unaided > 500
