import pytest

from vitforge.data.classes import Classes
from vitforge.data.labels import labelled_images
from vitforge.errors import InputError
from vitforge.options import LabelOptions

CLASSES = Classes(
    ("tench, Tinca tinca", "crane", "crème brûlée", "crane", "great white shark, man-eater"),
    ("n01440764", "n02012849", "n07000001", "n03126707", "n01484850"),
)


def labels(root, names, text=None, classes=CLASSES, **options):
    for name in names:
        (root / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "set" / name).touch()
    if text is not None:
        (root / "labels.csv").write_bytes(text.encode())
    file = None if text is None else root / "labels.csv"
    files = labelled_images(root / "set", classes, file, LabelOptions(**options))
    found = {file.path.relative_to(root / "set").as_posix(): file.label for file in files}
    return [found[name] for name in names]


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg 4\nb é.JPEG 2\n",
        "\ufeffa.jpg,4\r\n\r\nb é.JPEG,2\r\n,\r\n",
        "My labels\nfile;label\na.jpg;Great white shark\nb e\u0301.JPEG;crème brûlée\n",
        '"a.jpg"\t"n01484850"\n"b é.JPEG"\t"n07000001"',
        'id,image,label,note\n0,a.jpg,"great white shark, man-eater",x\n1,b é.JPEG,2.0,y',
        "a.jpg,4.000e+00\nb\u00a0é.JPEG,2E+00",
        "label,name\n4,a\n2,b é",
        "data\\set\\a.jpg  4 \ndata\\set\\b é.JPEG\t2\nabsent.jpg 1",
        "a.jpg great white shark, man-eater\nb é.JPEG crème brûlée",
        "file,classifier_guess,label\na.jpg,0,4\nb é.JPEG,0,2",
        "path,class_name,label\na.jpg,kind4,4\nb é.JPEG,kind2,2",
        ",image,kind\n0,a.jpg,4\n1,b é.JPEG,2",
        "name,path,y\na.jpg,set/a.jpg,4\nb é.JPEG,set/b é.JPEG,2",
        'file,note,label\na.jpg,"see\nc.png,x,1",4\nb é.JPEG,,2',
        "file,tench,crème brûlée,man-eater\na.jpg,0,0,1\nb é.JPEG,0.0,True,0",
        '{"file_name": "a.jpg", "label": 4}\n{"label": 2, "file_name": "b e\\u0301.JPEG", "n": 1}',
        '[\n {"image": "a.jpg", "y": "man-eater"},\n {"image": "b é.JPEG", "y": 2}\n]',
        '{"a.jpg": 4, "b é.JPEG": 2}',
    ],
)
def test_label_files_as_people_save_them(tmp_path, text):
    assert labels(tmp_path, ["a.jpg", "b é.JPEG", "c.png"], text) == [4, 2, None]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.jpg 5", "line 1: .*count from 1"),
        ("a.jpg 1\na.jpg 2", "line 2: .*another label"),
        ("a.jpg crane", "more than one class"),
        ("a.jpg;1,000", "'1,000' is not"),
        ("a.jpg 1.5", "'1.5' is not"),
        ("a.jpg zebra", "'zebra' is not"),
        ("a.jpg,1,2", "more than one column"),
        ("other.jpg 1", "No line"),
        ("file,class,target\na.jpg,1,2", r"column 2 \(class\) and column 3.*--label-column"),
        ("file,species,fold\na.jpg,zebra,2", "--label-column"),
        ("file,label,Label\na.jpg,1,2", "--label-column"),
        ("file,class_0,class_1\na.jpg,0,1", "one-hot columns by class name"),
        ("file,tench,man-eater\na.jpg,1,1", "line 2: one-hot"),
        ("file,tench\na.jpg,1", "headed by a class"),
        ("file,note,label\na.jpg,x,1,2", "line 2: .*more cells"),
        ('file,label,note\na.jpg,1,"x\na.jpg,2,y', "line 2 .*quotes"),
        ("a.jpg,1\na.jpg,1\na.jpg 2", "line 3 is not split"),
        ('{"file": "a.jpg", "label": [1, 2]}', "entry 1: .*is not a class"),
        ('{"file": "a.jpg", "label": 1', "not valid JSON"),
    ],
)
def test_ambiguous_label_files_name_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        labels(tmp_path, ["a.jpg"], text)


def test_subset_of_class_folders_is_mapped_by_name_not_order(tmp_path):
    names = ["n03126707/a.jpg", "Great_White_Shark/b.jpg", "tinca tinca/deep/c.jpg"]
    assert labels(tmp_path, names) == [3, 4, 0]


def test_one_unknown_class_folder_is_an_error(tmp_path):
    with pytest.raises(InputError, match="zebra"):
        labels(tmp_path, ["tench/a.jpg", "zebra/b.jpg"])


def test_unnamed_classes_follow_folder_order_only_if_all_are_there(tmp_path):
    assert labels(tmp_path, ["dog/a.jpg", "cat/b.jpg"], classes=Classes.numbered(2)) == [1, 0]
    assert labels(tmp_path, ["dog/a.jpg", "cat/b.jpg"], classes=Classes.numbered(3)) == [None] * 2


NUMBERED_FILES = ["0.png", "1.png", "2.png"]


@pytest.mark.parametrize(
    "text",
    [
        ",image,label\n0,2.png,4\n1,0.png,3\n2,1.png,3",
        "id,image,label\n0,2.png,4\n1,0.png,3\n2,1.png,3\n1,absent.png,0",
        "id,label\n2,4\n0,3\n1,3",
    ],
)
def test_row_numbers_are_not_taken_for_names(tmp_path, text):
    assert labels(tmp_path, NUMBERED_FILES, text) == [3, 3, 4]


def test_row_numbers_do_not_stand_in_for_absent_images(tmp_path):
    with pytest.raises(InputError, match="No line"):
        labels(tmp_path, NUMBERED_FILES, "id,image,label\n0,2.jpg,4\n1,0.jpg,3")


def test_user_chooses_between_columns(tmp_path):
    text = "id,image,truth,guess\n0,2,4,0\n1,0,3,0\n2,1,3,0"
    with pytest.raises(InputError, match="--image-column"):
        labels(tmp_path, NUMBERED_FILES, text, label_column="truth")
    for image, label in (("image", "Truth"), (2, "3")):
        found = labels(tmp_path, NUMBERED_FILES, text, image_column=image, label_column=label)
        assert found == [3, 3, 4]
    with pytest.raises(InputError, match=r"Choose from column 1 \(id\)"):
        labels(tmp_path, NUMBERED_FILES, text, label_column="y")


@pytest.mark.parametrize("names", [("1", "2", "3", "4"), ("01", "02", "03", "04")])
def test_numbers_that_are_both_names_and_indices(tmp_path, names):
    def read(*values, **options):
        text = "".join(f"{index}.png,{value}\n" for index, value in enumerate(values))
        return labels(tmp_path, NUMBERED_FILES, text, Classes(names), **options)

    for values in ((0, 1, 3), (1, 2, 3), (1.0, 2.0, 3.0), (0, 1, 4)):
        with pytest.raises(InputError, match=r"class named .* or index 1 .*--label-values"):
            read(*values)
    assert read(1, 2, 3, label_values="indices") == [1, 2, 3]
    assert read(1, 2, 3, label_values="names") == [0, 1, 2]
    assert read(1, 2, 4) == [0, 1, 3]  # there is no index 4


@pytest.mark.parametrize(
    "folders",
    [[str(n) for n in range(12)], [str(n) for n in range(1, 13)], [f"c{n}" for n in range(12)]],
)
def test_user_chooses_between_sorted_and_natural_folders(tmp_path, folders):
    names, classes = [f"{folder}/a.jpg" for folder in folders], Classes.numbered(12)
    with pytest.raises(InputError, match="--folder-order"):
        labels(tmp_path, names, classes=classes)
    assert labels(tmp_path, names, classes=classes, folder_order="natural") == list(range(12))
    as_text = [sorted(folders).index(folder) for folder in folders]
    assert labels(tmp_path, names, classes=classes, folder_order="sorted") == as_text


def test_some_numbered_folders_have_both_orders_too(tmp_path):
    names, classes = ["2/a.jpg", "11/a.jpg"], Classes.numbered(12)
    with pytest.raises(InputError, match=r"class 3 in sorted order .* but 11 in natural"):
        labels(tmp_path, names, classes=classes)
    assert labels(tmp_path, names, classes=classes, folder_order="sorted") == [4, 3]
    assert labels(tmp_path, names, classes=classes, label_values="indices") == [2, 11]


def test_folders_from_1_need_no_choice_where_the_orders_agree(tmp_path):
    assert labels(tmp_path, ["1/a.jpg", "2/a.jpg"], classes=Classes.numbered(2)) == [0, 1]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (None, {"label_column": "y"}, "no label file"),
        ("a.jpg 1", {"folder_order": "sorted"}, "two sources"),
        (None, {"folder_order": "sorted"}, "a folder for each of the 5"),
        (None, {"folder_order": "random"}, "not one of sorted, natural"),
    ],
)
def test_option_that_cannot_apply_is_an_error(tmp_path, text, options, cause):
    with pytest.raises(InputError, match=cause):
        labels(tmp_path, ["tench/a.jpg"], text, **options)


def test_long_table_whose_row_numbers_are_also_names(tmp_path):
    names = [f"{n}.png" for n in range(1100)]
    text = "file\tid\tlabel\n" + "".join(f"{n}.png\t{1099 - n}\t{n % 5}\n" for n in range(1100))
    assert labels(tmp_path, names, text) == [n % 5 for n in range(1100)]
