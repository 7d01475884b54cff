"""MODEL as `script.py:function`. This is the only way in which loading a model runs its code."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from torch import nn

from vitforge.errors import InputError

_SCRIPT = re.compile(r"(.+\.py)(?::(\w*))?", re.DOTALL)

HOW_TO = """\
Write a script that builds your model, and give `script.py:load` as MODEL:
    def load():
        model = MyModel(); model.load_state_dict(torch.load("weights.pth"))
        return model, my_validation_transform"""


def is_script(text: str) -> bool:
    return bool(_SCRIPT.fullmatch(text)) and not Path(text).is_dir()


def run_script(text: str) -> tuple[nn.Module, Callable[[Any], Any] | None]:
    """The module that the function returns, and its transform if it returns one too."""
    match = _SCRIPT.fullmatch(text)
    assert match is not None
    path, name = Path(match[1]), match[2]
    if not path.is_file():
        raise InputError(f"There is no script {path}. Check its name.")
    if not name:
        raise InputError(f"Name the function in {path} to call, as in {path}:load. {HOW_TO}")
    with _running(path):
        function = getattr(_import(path), name, None)
        result = function() if callable(function) else None
    if not callable(function):
        raise InputError(f"{path} has no function called {name}. {HOW_TO}")
    match result:
        case nn.Module():
            return result, None
        case (nn.Module() as module, transform) if transform is None or callable(transform):
            return module, transform
    raise InputError(
        f"{text} returns a {type(result).__name__}. It must return the torch module, or the "
        "module and its validation transform."
    )


def _import(path: Path) -> Any:
    # Its own name could hide an installed package, as a script called timm.py would.
    spec = importlib.util.spec_from_file_location("vitforge_user_script", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _running(path: Path) -> Iterator[None]:
    """As under `python script.py`, it can import the files beside it and sees no arguments."""
    folder, arguments = str(path.resolve().parent), sys.argv
    sys.path.insert(0, folder)
    sys.argv = [str(path)]
    try:
        with redirect_stdout(sys.stderr):  # what it prints must not land in --json's output
            yield
    except (Exception, SystemExit) as error:  # this is the user's code, which may raise anything
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename).name == path.name]
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        raise InputError(
            f"{where}: {type(error).__name__}: {error}. Mend the script. Code that trains belongs "
            'under `if __name__ == "__main__":`, where it is not run.'
        ) from error
    finally:
        sys.argv = arguments
        sys.path.remove(folder)
