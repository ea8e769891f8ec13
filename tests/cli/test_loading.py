from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from autolayout.cli import models, samples, weights
from autolayout.cli.shapes import parse_input
from autolayout.demo import detector
from autolayout.errors import InputError

CPU = torch.device("cpu")
ZOO = """\
import torch
from torch import nn

class Net(nn.Conv2d):
    def __init__(self):
        super().__init__(5, 4, 3)

class Sized(nn.Module):
    def __init__(self, width): ...

class Pair(nn.Module):
    def forward(self, image, scale=None, mask=None): ...

instance = Net()
number = 3
def factory(): return Net()
def with_sample(): return Net(), torch.ones(1, 5, 9, 9)
def broken(): raise KeyError("no config")
def quits(): raise SystemExit(2)
"""


@pytest.fixture(autouse=True)
def zoo(workplace):
    (workplace / "my zoo.py").write_text(ZOO)


def sample_of(spec, *shapes):
    return samples.choose(models.load(spec), [parse_input(shape) for shape in shapes], CPU)[0]


@pytest.mark.parametrize("name", ["Net", "instance", "factory"])
def test_classes_instances_and_factories_get_a_shape_from_their_first_layer(name):
    assert sample_of(f"my zoo.py:{name}").shape == (4, 5, 224, 224)


def test_the_name_says_which_model_a_function_built(workplace):
    assert models.load("my zoo.py:Net").name == "Net"
    assert models.load(f"{workplace}/my zoo.py:factory").name == "Net (my zoo.py:factory)"


def test_a_factorys_sample_is_used_unless_a_shape_is_given():
    assert torch.equal(sample_of("my zoo.py:with_sample"), torch.ones(1, 5, 9, 9))
    assert sample_of("my zoo.py:with_sample", "2x5x7x7").shape == (2, 5, 7, 7)


@pytest.mark.parametrize(("package", "spec"), [("pkg_a", "pkg_a/net.py:Net"), ("pkg_b", "pkg_b.net:Net")])
def test_a_model_in_a_package_can_import_relatively(package, spec):
    Path(package).mkdir()
    for name, text in {"__init__": "", "zoo": ZOO, "net": "from .zoo import Net"}.items():
        Path(package, f"{name}.py").write_text(text)
    assert models.load(spec).model.in_channels == 5


def test_several_inputs_with_names_and_dtypes():
    image, scale = sample_of("my zoo.py:Pair", "scale=[]", "image=1,3,8,8:fp16")
    assert (image.dtype, scale.shape) == (torch.float16, ())
    sample = sample_of("my zoo.py:Pair", "1,3,8,8", "mask=1,8:bool")
    assert {name: tensor.dtype for name, tensor in sample.items()} == {"image": torch.float32, "mask": torch.bool}
    with pytest.raises(InputError, match=r"imag do not fit forward\(image, scale, mask\)"):
        sample_of("my zoo.py:Pair", "imag=1,3")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("resnet50", "does not name a model"),
        ("my zoo.py", "does not name a model"),
        ("absent.py:Net", "no such file"),
        ("absent.module:Net", "No module named"),
        ("my zoo.py:Nett", "did you mean Net"),
        ("my zoo.py:Sized", "needs arguments"),
        ("my zoo.py:number", "not a torch.nn.Module"),
        ("my zoo.py:broken", r"KeyError: 'no config' \(my zoo.py:18\)"),
        ("my zoo.py:quits", "SystemExit"),
        ("my zoo.py:Pair", "give --input-shape"),
        ("torchvision:resnet5", "did you mean resnet50"),
        ("timm:resnet5", "timm has no model"),
    ],
)
def test_bad_models(spec, cause):
    with pytest.raises(InputError, match=cause):
        sample_of(spec)


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        ("torchvision:squeezenet1_1", (4, 3, 224, 224)),
        ("torchvision:lraspp_mobilenet_v3_large", (4, 3, 224, 224)),
        ("torchvision:mc3_18", (1, 3, 16, 112, 112)),
        ("timm:test_resnet", (4, 3, 160, 160)),
    ],
)
def test_library_models_need_no_download_and_no_shape(spec, shape, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "cache")
    assert sample_of(spec).shape == shape
    assert not Path("cache").exists()


def test_a_transformers_checkpoint_keeps_its_head(workplace):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained("tiny")
    loaded = models.load(f"hf:{workplace / 'tiny'}")
    assert loaded.name == "tiny"
    assert loaded.model(*samples.choose(loaded, None, CPU)[0]).logits.shape == (4, 3)


def test_the_demo_repeats_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    (first, images), (second, again) = detector(), detector()
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(first(images), second(again), rtol=0, atol=0)


def network(width=4):
    return nn.Sequential(nn.Conv2d(3, width, 1), nn.BatchNorm2d(width))


@pytest.mark.parametrize("prefix", ["", "module.", "module._orig_mod."])
@pytest.mark.parametrize("form", ["plain", "wrapped", "safetensors"])
def test_weights_load(prefix, form):
    source, model = network(), network()
    state = {prefix + name: tensor for name, tensor in source.state_dict().items()}
    path = "w.safetensors" if form == "safetensors" else "w.pt"
    save = safetensors.torch.save_file if form == "safetensors" else torch.save
    save({"epoch": 3, "state_dict": state} if form == "wrapped" else state, path)
    weights.load(model, path, CPU)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_tied_weight_may_be_stored_once():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    safetensors.torch.save_file({"0.weight": torch.ones(2, 2)}, "w.safetensors")
    weights.load(model, "w.safetensors", CPU)
    assert torch.equal(model[1].weight, torch.ones(2, 2))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (network(8).state_dict(), r"0.weight is \[8, 3, 1, 1\] in the file and \[4, 3, 1, 1\]"),
        ({"other": torch.ones(1)}, r"6 missing \(first: 0.weight\); 1 unexpected"),
        (network(), "weights alone"),
        (torch.ones(1), "not a state_dict"),
        (b"", "weights alone"),
        (b"hello", "weights alone"),
        (b"PK\x03\x04cut short", "cannot read the weights"),
    ],
)
def test_bad_weights(content, cause):
    if isinstance(content, bytes):
        Path("w.pt").write_bytes(content)
    else:
        torch.save(content, "w.pt")
    with pytest.raises(InputError, match=cause):
        weights.load(network(), "w.pt", CPU)
