"""The manual is true: the guide's examples run, its transforms match, and every link resolves."""

import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import timm
import torch
import torchvision.transforms as T
from PIL import Image, ImageOps
from torch import nn
from torchvision.transforms import v2

import vitforge
from tests.support import transforms
from tests.support.miniatures import MEAN, SIZE, STD, scramble
from tests.support.readme import CODE_BLOCK, ROOT, steps_in
from tests.support.transforms import A, cv2
from vitforge import pipeline
from vitforge.cli import main
from vitforge.cli.arguments import make_parser
from vitforge.data.probes import make_probes
from vitforge.data.transforms import apply_transform
from vitforge.engines.table import BACKENDS
from vitforge.models.loading.sources import resolve
from vitforge.options import ExportOptions

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# The text under each heading. A comment in a code block has one #, and these have two or three.
_, *_PARTS = re.split(r"^###? (.+)\n", (ROOT / "docs/guide.md").read_text(), flags=re.M)
GUIDE = dict(zip(_PARTS[::2], _PARTS[1::2], strict=True))

PETS = ("bird", "cat", "dog")
SWIN_T = "swin_tiny_patch4_window7_224"
SMALL = {"embed_dim": 32, "depths": (1, 1), "num_heads": (2, 4), "img_size": SIZE}


def write_pets(folder, count, seed):
    """Each class has its own strongest colour, so that even a random backbone tells them apart."""
    for label, name in enumerate(PETS):
        (folder / name).mkdir(parents=True)
        for number, pixels in enumerate(make_probes((64, 72), count, seed + label)):
            tint = np.eye(3, dtype=np.uint8)[label] * 170
            Image.fromarray(pixels // 3 + tint).save(folder / name / f"{number}.png")


def with_trained_head(head_for, seed):
    """A miniature of the guide's Swin-T, and a head that is fitted to its features of train/."""
    backbone = scramble(timm.create_model(SWIN_T, num_classes=0, **SMALL), seed)
    files = sorted(Path("train").glob("*/*.png"))
    transform = transforms.pillow(T.Resize(SIZE))
    with torch.no_grad():
        features = backbone(torch.stack([transform(Image.open(file)) for file in files]))
    labels = torch.tensor([PETS.index(file.parent.name) for file in files])
    head = scramble(head_for(backbone.num_features), seed)
    optimiser = torch.optim.Adam(head.parameters(), 0.01)
    for _ in range(50):
        optimiser.zero_grad()
        nn.functional.cross_entropy(head(features), labels).backward()
        optimiser.step()
    return backbone, head


def mlp(width):
    return nn.Sequential(nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 3))


def write_checkpoints():
    for seed, name in enumerate(("pets.pth", "pets-v2.pth")):
        backbone, backbone.head.fc = with_trained_head(lambda width: nn.Linear(width, 3), seed)
        torch.save({"state_dict": backbone.state_dict(), "img_size": SIZE}, name)
    torch.save(nn.Sequential(*with_trained_head(mlp, 2)).state_dict(), "pets-mlp.pth")


class Reader:
    """Types the guide's examples into the working folder. `names` are its Python variables."""

    def __init__(self, stack):
        self.names, self._stack, self._address = {}, stack, None

    def follow(self, heading):
        """Take a section's steps, and return what the last one printed."""
        return [self.step(*step) for step in steps_in(GUIDE[heading])][-1]

    def step(self, language, text):
        with redirect_stdout(printed := io.StringIO()):
            {"sh": self._type, "python": self._run}[language](text)
        return printed.getvalue()

    def _run(self, code):
        if script := re.match(r"# (\w+\.py)\n", code):
            code = code.replace(f'"{SWIN_T}"', f'"{SWIN_T}", **{SMALL}')
            Path(script[1]).write_text(code.replace("(224, 224)", str(SIZE)))
        else:
            exec(code, self.names)

    def _type(self, line):
        line, _, file = line.partition(" > ")
        program, *words = shlex.split(line.replace("localhost:8000", str(self._address)))
        if program == "curl":
            assert self._address, "no server was started"
            command = ["curl", "--silent", "--fail-with-body", "--noproxy", "*", *words]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout
            print(done.stdout)
        elif words[0] == "serve":
            self._address = self._stack.enter_context(server(words))
        else:
            assert (program, main(words)) == ("vitforge", 0), line
        if file:
            Path(file).write_text(sys.stdout.getvalue())


@contextmanager
def server(words):
    command = [sys.executable, "-m", "vitforge", *words, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(x.split("//")[-1].strip() for x in process.stderr if x.startswith("Serving"))
        finally:
            process.terminate()
            process.communicate()


@pytest.fixture(scope="module")
def deployed_pets(tmp_path_factory):
    """A folder with what the guide says you need, after its step 2."""
    folder = tmp_path_factory.mktemp("guide")
    with pytest.MonkeyPatch.context() as patch, chdir(folder):
        # Other tests cover the GPU's engines, which take most of the time to build.
        on_cpu = [backend for backend in BACKENDS if backend.device == "cpu"]
        patch.setattr("vitforge.engines.request.BACKENDS", on_cpu)
        patch.setattr(import_module("vitforge.pipeline.deploy"), "SECONDS_PER_TIMING", 0.01)
        write_pets(folder / "train", 8, seed=10)
        write_pets(folder / "val", 70, seed=20)
        shutil.copy("val/cat/3.png", "photo.jpg")
        write_checkpoints()
        Reader(None).follow("2. Deploy")
        yield folder


@pytest.fixture
def reader(deployed_pets, tmp_path):
    with chdir(shutil.copytree(deployed_pets, tmp_path / "copy")), ExitStack() as servers:
        yield Reader(servers)


def test_every_example_of_the_guide_is_tested():
    assert [heading for heading, text in GUIDE.items() if CODE_BLOCK.search(text)] == [
        *("2. Deploy", "4. Pack and serve", "Update a served model", "Image search"),
        "Installing",  # by test_installed.py
        *("Commands", "Python", "Regression tests in your CI"),
    ]


def test_deploying_a_checkpoint_and_a_script(reader):
    Path("model.py").unlink()
    for bundle, reference in (("pets", "PyTorch"), ("pets-mlp", "your module and transform")):
        judged = {row.engine: row for row in pipeline.info(bundle).engines}
        row = judged["onnxruntime cpu int8"]
        assert (row.verdict, row.report.reference) == ("pass", reference)
        with vitforge.load(bundle) as classifier:
            assert classifier.predict(["photo.jpg"])[0].labels[0] == "cat"


def test_the_tables_columns_are_those_explained(reader, capsys):
    main(["info", "pets"])
    printed = re.search(r"^ engine .*", capsys.readouterr().out, re.M)[0]
    explained = [row[0] for row in table_rows(GUIDE["3. Read the table"])]
    assert [x for x in re.split(r"\s\s+", printed.strip()) if x != "size"] == explained


def test_packing_serving_and_updating(reader):
    (request,) = (line for _, line in steps_in(GUIDE["4. Pack and serve"]) if "curl" in line)
    answers = []
    for heading in ("4. Pack and serve", "Update a served model"):
        reader.follow(heading)
        (answer,) = json.loads(reader.step("sh", request))["predictions"]
        with vitforge.load("pets") as classifier:
            (wanted,) = classifier.predict(["photo.jpg"])
        assert answer["labels"][0] == "cat"
        assert answer["probabilities"] == pytest.approx(wanted.probabilities, rel=1e-3)
        answers.append(answer["probabilities"])
    assert answers[0] != pytest.approx(answers[1], rel=1e-2)


def test_image_search_finds_the_picture_and_then_its_class(reader):
    found = reader.follow("Image search").splitlines()
    assert found[0] == "1.000 val/cat/3.png"
    assert len(found) == 5 and all("val/cat/" in line for line in found)

    Path("val/cat/3.png").rename("val/cat/moved.png")
    Path("val/cat/broken.png").write_text("not a picture")
    assert main(["predict", "search", "val", "-o", "index.parquet"]) == 2
    *_, search = steps_in(GUIDE["Image search"])
    found = reader.step(*search)
    assert found.startswith("1.000 val/cat/moved.png") and "cat/3.png" not in found


def test_python(reader):
    reader.follow("Python")
    assert reader.names["summary"].verdict == "pass"
    assert reader.names["best"].labels[0] == PETS[reader.names["logits"].argmax()] == "cat"


def test_regression_tests(reader):
    reader.follow("Regression tests in your CI")
    reader.names["test_model"]()
    assert 'failures="0"' in Path("parity.xml").read_text()


def test_the_synopsis_has_every_command_and_only_real_options(capsys):
    def help_of(*words):
        with pytest.raises(SystemExit):
            make_parser().parse_args([*words, "--help"])
        return capsys.readouterr().out

    ((_, synopsis),) = steps_in(GUIDE["Commands"])
    lines = {line.split()[1]: line for line in synopsis.splitlines()}
    assert set(lines) == set(re.findall(r"^    ([\w-]+)\s", help_of().split("COMMAND\n")[-1], re.M))
    for command, line in lines.items():
        assert set(re.findall(r"--[\w-]+", line)) <= set(re.findall(r"--[\w-]+", help_of(command)))


def table_rows(text):
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]
    return rows[1:]


def as_the_library_does(cell, path):
    """The model's input for a picture, by the steps that a row of the table lists."""
    if cell.startswith("YOLO's letterbox"):
        with mock.patch.object(transforms, "SIDE", 224):
            return apply_transform(transforms.yolo, Image.open(path))
    names = {**vars(T), "v2": v2, "A": A, "cv2": cv2, "timm": timm, "ImageOps": ImageOps}
    image = Image.open(path)
    for code in re.findall("`(.+?)`", cell):
        step = eval(code, names | {"image": image, "path": str(path)})
        if isinstance(step, A.BasicTransform):
            image = step(image=np.array(image))["image"]
        else:
            image = step(image) if callable(step) else step
    if not isinstance(image, torch.Tensor) or image.dtype == torch.uint8:  # not yet normalised
        ending = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
        image = v2.Compose(ending)(image)
    return image.numpy()


@pytest.fixture(scope="module")
def bare_weights(tmp_path_factory):
    model = timm.create_model(SWIN_T, num_classes=3, embed_dim=32, depths=(1,), num_heads=(2,))
    torch.save(model.state_dict(), path := tmp_path_factory.mktemp("bare") / "weights.pth")
    return path


@pytest.mark.parametrize(("cell", "flags"), table_rows(GUIDE["From a transform to options"]))
def test_a_rows_options_give_its_transforms_pixels(cell, flags, bare_weights, tmp_path):
    given = vars(make_parser().parse_args(["export", "M", "-o", "B", *flags.strip("`").split()]))
    options = {k: v for k, v in given.items() if k not in ("command", "model", "bundle", "json")}
    recipe = resolve(bare_weights, ExportOptions(**options)).spec.preprocess
    random = np.random.default_rng(0)
    # Odd margins, and sides that scale to a half, are where libraries' rounding differs.
    for shape in ((375, 500), (500, 333), (301, 448), (448, 303), (97, 130), (224, 224)):
        path = tmp_path / "picture.bmp"
        Image.fromarray(random.integers(0, 256, (*shape, 3), np.uint8)).save(path)
        ours = recipe.normalise(recipe(path)[None])[0]
        assert np.abs(ours - as_the_library_does(cell, path)).max() < 1e-5, shape


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", CODE_BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)(.+?)\)", CODE_BLOCK.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}
