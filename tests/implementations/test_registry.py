import pytest
from torch import nn

import autolayout
from tests.support import CONV, Net, assert_same, conv, convolutions_of, forced, image, layers_of, optimized_pair


def test_a_chain_is_registered_listed_and_removed(register):
    def build(site):
        first, second = site.modules
        return lambda x: second(first(x))

    entry = register("mine", (nn.Conv2d, nn.Tanh), build, modes="inference")
    assert entry in autolayout.registered() and "packed_conv" in [e.name for e in autolayout.registered()]
    fast, twin = optimized_pair(nn.Sequential(conv(), nn.Tanh(), conv()).eval(), image())
    autolayout.unregister("mine")
    assert [layer["implementation"] for layer in layers_of(fast)] == ["mine", CONV]
    assert_same(fast, twin, image())
    assert "mine" in fast.code and "mine" not in forced(twin, image()).code


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"check": lambda site: "too small"}, "too small"),
        ({"devices": "cuda"}, "cuda only"),
        ({"modes": "training"}, "training only"),
    ],
)
def test_the_report_says_why_one_declined(register, options, reason):
    register("mine", nn.Conv2d, lambda site: site.modules[0], **options)
    candidates = layers_of(forced(Net().eval(), image()))[0]["candidates"]
    assert reason in next(c["unavailable"] for c in candidates if c["implementation"] == "mine")


@pytest.mark.parametrize(
    ("name", "layers", "options"),
    [("packed_conv", nn.ReLU, {}), ("a b", nn.ReLU, {}), ("ok", int, {}), ("ok", nn.ReLU, {"devices": "tpu"})],
)
def test_bad_registrations(register, name, layers, options):
    before = autolayout.registered()
    with pytest.raises(ValueError):
        register(name, layers, lambda site: None, **options)
    assert autolayout.registered() == before


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"only": "body"}, ["body.0", "body.3"]),
        ({"only": ["*.0"]}, ["stem.0", "body.0"]),
        ({"exclude": "body.0"}, ["stem.0", "body.3"]),
        ({"exclude": nn.Conv2d}, []),
    ],
)
def test_only_and_exclude(options, expected):
    fast, twin = optimized_pair(Net().eval(), image(), **options)
    assert [layer["module"] for layer in convolutions_of(fast) if layer["layout"] == "channels_last"] == expected
    assert_same(fast, twin, image())


def test_pins_choose_or_say_why_not():
    fast = forced(Net().eval(), image(), pin={"stem": "torch", "body.3": "matmul_conv"})
    assert [layer["implementation"] for layer in convolutions_of(fast)] == ["torch", CONV, "matmul_conv"]
    with pytest.raises(ValueError, match="1x1"):
        forced(Net().eval(), image(), pin={"stem": "matmul_conv"})


def test_an_unregistered_built_in_is_put_back_in_its_place(register):
    before = autolayout.registered()
    entry = autolayout.unregister("shuffle")
    assert entry not in autolayout.registered()
    register(entry)
    assert autolayout.registered() == before


def test_folded_conv_does_not_give_way_to_an_entry_that_is_gone(register):
    for entry in autolayout.registered():
        if entry.name != "folded_conv":
            autolayout.unregister(entry.name)
    assert "folded_conv" in forced(Net().eval(), image()).code


def test_an_entry_that_declines_leaves_its_layers_to_the_others(register):
    plain = [layer["implementation"] for layer in convolutions_of(forced(Net().eval(), image()))]
    register("mine", nn.Sequential, lambda site: site.modules[0], check=lambda site: "not today")
    assert [layer["implementation"] for layer in convolutions_of(forced(Net().eval(), image()))] == plain


def test_a_pattern_with_two_inputs_and_a_probe(register):
    def find(graph, node):
        return autolayout.Match((node,), node) if node.target == "add" and len(node.all_input_nodes) == 2 else None

    class Sum(Net):
        def forward(self, x):
            x = self.stem(x)
            return self.body(x + x.flip(2))

    register("my_sum", autolayout.Pattern("add", find), lambda site: lambda a, b: a + b)
    register("absent", autolayout.Pattern("add", find), lambda site: None, available=lambda: "no such library")
    fast, twin = optimized_pair(Sum().eval(), image())
    (layer,) = [layer for layer in layers_of(fast) if layer["implementation"] == "my_sum"]
    assert {c["implementation"]: c["unavailable"] for c in layer["candidates"]}["absent"] == "no such library"
    assert_same(fast, twin, image())


def test_a_bug_in_a_built_in_kernel_warns_and_raises_when_strict(monkeypatch):
    monkeypatch.delattr("autolayout.implementations.patterns.folding.torch")
    with pytest.raises(NameError):
        forced(Net().eval(), image())
    monkeypatch.setenv("AUTOLAYOUT_STRICT", "0")
    with pytest.warns(UserWarning, match="own code raised NameError"):
        fast, twin = optimized_pair(Net().eval(), image())
    assert_same(fast, twin, image())
