"""The code of docs/recipes.md runs as it is written, gives the original's results and keeps the fast path."""

import functools
import importlib
import re
from pathlib import Path

import pytest
import torch

import autolayout
from benchmarks.programs import PROGRAMS
from tests.support import Net, assert_close, image

pytestmark = pytest.mark.filterwarnings("error::autolayout.FallbackWarning")
PAGE = Path(__file__).parents[1] / "docs/recipes.md"


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """A race between tiny models is decided by noise."""
    monkeypatch.setattr(autolayout, "optimize", functools.partial(autolayout.optimize, strategy="channels_last"))


def recipe(heading):
    return re.search(rf"## {heading}\n.*?```python\n(.*?)```", PAGE.read_text(), re.S)[1]


def tiny(name, library=None):
    pytest.importorskip(library or name)
    return PROGRAMS[name](tiny=True)


def check(program, code):
    """Run the program before and after the code, and return both results."""
    want = program.run()
    exec(code, {"autolayout": autolayout, "torch": torch, **program.names})
    with autolayout.coverage() as seen:
        got = program.run()
    assert seen.optimized == seen.total > 0, seen
    assert_close(got, want, 1e-3)
    return got, want


def test_diffusers():
    program = tiny("diffusers")
    check(program, recipe("A diffusers pipeline"))
    program.names["request"].update(height=24, num_inference_steps=2, guidance_scale=1.0)
    check(program, "")


@pytest.mark.slow
def test_a_unet_that_is_called_otherwise_than_its_sample():
    unet, latents, text = tiny("diffusers").modules[0], torch.randn(2, 4, 8, 8), torch.randn(2, 7, 16)
    fast = autolayout.optimize(unet, (latents, 10, text))
    for timestep in (981, 0):
        arguments = {"encoder_hidden_states": text, "cross_attention_kwargs": None, "return_dict": True}
        with torch.no_grad(), autolayout.coverage() as seen:
            got = fast(latents, timestep, **arguments)
        assert seen.optimized == seen.total > 0, seen
        assert_close(got.sample, unet(latents, timestep, text).sample.detach())


def test_a_transformers_pipeline():
    check(tiny("transformers"), recipe("A transformers pipeline"))


def test_whisper():
    check(tiny("whisper", "transformers"), recipe("Whisper's generate"))


@pytest.mark.slow
def test_whisper_recorded_as_a_whole():
    check(tiny("whisper", "transformers"), recipe("Whisper's generate").replace("model.get_encoder()", "model"))


def test_timm():
    check(tiny("timm"), recipe("timm feature extraction"))


def test_monai():
    got, want = check(tiny("monai"), recipe("MONAI's sliding window"))
    assert type(got).__name__ == "MetaTensor" and got.meta["filename_or_obj"] == ["scan.nii"]
    assert_close(vars(got), vars(want))


COUNTED = """
import warnings

def counted(batch):
    warnings.simplefilter("error", autolayout.FallbackWarning)  # weights that cannot be cached give one too
    with autolayout.coverage() as seen:
        return predict(batch), seen.optimized, seen.total
"""


def test_a_server(tmp_path, monkeypatch):
    (tmp_path / "recipe_server.py").write_text(recipe("A server with worker processes") + COUNTED)
    monkeypatch.syspath_prepend(tmp_path)
    server, model, batches = importlib.import_module("recipe_server"), Net(), [image(1), image(3)]
    with server.start_server(model, image(), workers=1) as pool:
        answers = pool.map_async(server.counted, batches).get(timeout=300)
    for batch, (output, optimized, total) in zip(batches, answers, strict=True):
        assert_close(output, model(batch).detach())
        assert optimized == total == 3
