"""Turn a MODEL argument into a module."""

from __future__ import annotations

import contextlib
import difflib
import functools
import importlib
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from autolayout.cli.shapes import InputSpec
from autolayout.errors import InputError
from autolayout.report.wording import shareable

_FORMS = "file.py:name, package.module:name, torchvision:NAME, timm:NAME or hf:NAME"


@dataclass(frozen=True)
class Loaded:
    """A model, its name for the report, and what is known about its input."""

    model: nn.Module
    name: str
    sample: Any = None  # a factory's own
    inputs: tuple[InputSpec, ...] = ()  # what the model's library says one example looks like, without the batch


@contextlib.contextmanager
def blame(what: str) -> Iterator[None]:
    """Raise an error of the user's or a library's code again as InputError, with `what` and the line that raised."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        ours = (sys.prefix, sys.base_prefix, str(Path(__file__).parent), "<")
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
        where = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{what}: {type(error).__name__}: {cause:.300}{where}") from error


def load(spec: str, pretrained: bool = True) -> Loaded:
    """Return the model that a MODEL argument names.

    Args:
        spec: The argument, such as `net.py:build` or `timm:resnet50`.
        pretrained: False skips the download of weights that are about to be replaced.

    Raises:
        InputError: There is no such model, or building it fails.
    """
    library, _, name = spec.partition(":")
    with blame(f"cannot load {spec}"):
        if library == "torchvision" and name:
            return _torchvision(name)
        if library == "timm" and name:
            return _timm(name, pretrained)
        if library == "hf" and name:
            return _transformers(name)
        return _own(spec)


def _torchvision(name: str) -> Loaded:
    zoo = _require("torchvision").models
    name = name.lower()
    if name not in zoo.list_models():
        raise InputError(f"torchvision has no model '{name}'{_closest(name, zoo.list_models())}")
    builder = zoo.get_model_builder(name)
    # Detection and segmentation models download their backbone unless told not to.
    model = builder(
        **{key: None for key in ("weights", "weights_backbone") if key in inspect.signature(builder).parameters}
    )
    size = getattr(model, "image_size", 299 if name == "inception_v3" else 224)
    if ".video." in builder.__module__:
        size = 112 if builder.__module__.endswith(".resnet") else 224
        return Loaded(model, name, inputs=(InputSpec((3, 16, size, size)),))
    images = 2 if ".optical_flow." in builder.__module__ else 1
    return Loaded(model, name, inputs=(InputSpec((3, size, size)),) * images)


def _timm(name: str, pretrained: bool) -> Loaded:
    timm = _require("timm")
    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model '{name}'{_closest(name, timm.list_models())}")
    # A tag (resnet50.a1_in1k) or a hub path names weights. A bare architecture needs no download.
    model = timm.create_model(name, pretrained=pretrained and ("." in name or ":" in name))
    shape = tuple(model.pretrained_cfg.get("input_size", (3, 224, 224)))
    return Loaded(model, _without_folder(name), inputs=(InputSpec(shape),))


def _transformers(name: str) -> Loaded:
    transformers = _require("transformers")
    name = os.path.expanduser(name)
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    # The checkpoint's own class keeps its head, which AutoModel drops.
    architecture = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    model = architecture.from_pretrained(name, config=config, trust_remote_code=False)
    inputs: tuple[InputSpec, ...] = ()
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", None) or 224
        sides = (size, size) if isinstance(size, int) else tuple(size)
        inputs = (InputSpec((getattr(config, "num_channels", 3), *sides), "pixel_values"),)
    elif model.main_input_name == "input_ids":
        inputs = (InputSpec((128,), "input_ids", "int64"),)
    elif model.main_input_name == "input_values":
        inputs = (InputSpec((16000,), "input_values"),)
    return Loaded(model, _without_folder(name), inputs=inputs)


def _own(spec: str) -> Loaded:
    """Return the user's own model, from `file.py:name` or `package.module:name`."""
    where, _, name = spec.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"'{spec}' does not name a model; give {_FORMS}")
    if where.lower().endswith(".py") or os.sep in where:
        module = _import_file(Path(where).expanduser())
    else:
        _search(Path.cwd())  # as `python -m` does; an installed script does not
        module = importlib.import_module(where)
    try:
        found: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{where} has no '{name}'{_closest(name, vars(module))}") from None
    if callable(found) and not isinstance(found, nn.Module):
        _check_takes_no_arguments(found, spec)
        found = found()
    model, sample = found, None
    if isinstance(found, (tuple, list)) and len(found) == 2:
        model, sample = found
    if not isinstance(model, nn.Module):
        raise InputError(f"{spec} gave a {type(model).__name__}, not a torch.nn.Module or (module, sample_input)")
    if name != type(model).__name__:
        # A function is called `build` or the like in every file, and its class may be Sequential.
        name = f"{type(model).__name__} ({shareable([spec])[0]})"
    return Loaded(model, name, sample)


def _check_takes_no_arguments(factory: Any, spec: str) -> None:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise InputError(f"{spec} needs arguments ({error}); name a function that builds it without any") from None


def _import_file(file: Path) -> ModuleType:
    """Run a file as a module that can import its neighbours, by name or relatively."""
    if not file.is_file():
        raise InputError(f"cannot read the model file {file}: there is no such file")
    file = Path(os.path.abspath(file))
    package: list[str] = []
    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        package.insert(0, root.name)
        root = root.parent
    _search(Path.cwd())
    if package:
        _search(root)
        sys.path.append(str(file.parent))  # last: in a package, a neighbour may share a library's name
    else:
        _search(file.parent)
    # A prefix keeps a file called `torch.py` or `code.py` from replacing that module.
    module = ModuleType(".".join([*package, f"_autolayout_{file.stem.replace('.', '_')}"]))
    module.__file__, module.__package__ = str(file), ".".join(package)
    sys.modules[module.__name__] = module  # dataclasses and pickle look classes up here
    # Compiled afresh: cached bytecode misses an edit made within the same second.
    linecache.checkcache(str(file))
    exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    return module


def _search(folder: Path) -> None:
    """Put a folder at the front of the import path."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise InputError(f"this model needs {package}: run `pip install {package}` ({error})") from None


def _closest(name: str, names: Iterable[str]) -> str:
    """Return the end of an error message that suggests similar names, if there are any."""
    matches = difflib.get_close_matches(name, [each for each in names if not each.startswith("_")])
    return f"; did you mean {' or '.join(matches)}?" if matches else ""


def _without_folder(name: str) -> str:
    path = Path(name.removeprefix("local-dir:"))
    return path.name if path.is_absolute() else name
