import json

import pytest
import torch
from torch import nn

import autolayout
from autolayout.report import schema
from tests.support import Between, Net, conv, forced, image, layers_of


def flat(x):
    return x.view(len(x), -1).view(x.shape)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.fixture(scope="module")
def record():
    torch.manual_seed(0)
    return autolayout.report_of(forced(nn.Sequential(Between(flat), Net()), image())).data


def test_the_record_is_plain_json_of_the_schema(record):
    assert json.loads(json.dumps(record, allow_nan=False)) == record
    assert schema.complete(record)["plan"]["modes"].keys() == {"training", "inference"}


def test_every_reference_in_a_plan_resolves(record):
    plan = record["plan"]
    layers = {layer["id"]: layer for layer in plan["layers"]}
    assert len(layers) == len(plan["layers"])
    assert {name for layer in layers.values() for name in layer["inputs"]} <= layers.keys()
    assert {c[end] for c in plan["conversions"] for end in ("producer", "consumer")} <= {None, *layers}
    regions = {name: region["id"] for region in plan["regions"] for name in region["layers"]}
    assert regions == {name: layer["region"] for name, layer in layers.items() if layer["layout"] == "channels_last"}
    assert sum(entry["layers"] for entry in plan["implementations"]) == sum(
        layer["implementation"] != "torch" for layer in layers.values()
    )


def test_the_models_figures_are_its_own(record):
    model = nn.Sequential(Between(flat), Net())
    assert record["model"]["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    assert record["model"]["convolutions"] == record["model"]["convolutions_in_graph"] == 5
    leaves = [name for name, module in model.named_modules() if not list(module.children())]
    assert [step["name"] for step in record["steps"]] == leaves
    assert record["environment"]["torch"] == torch.__version__ and record["environment"]["dtype"] == "float32"


def test_a_barrier_and_its_conversion_name_the_users_line(record):
    structure = record["structure"]
    barrier = structure["barriers"][0]
    assert (barrier["module"], barrier["op"]) == ("0", "view") and "reshape" in barrier["suggestion"]
    assert barrier["source"]["line"] == flat.__code__.co_firstlineno + 1
    assert {c["to"] for c in structure["conversions"] if c["op"] == "view"} == {"original", "channels_last"}


def test_an_untraced_module_is_listed_with_its_line():
    report = autolayout.profile(Between(Branching()).eval(), image())
    entry = next(entry for entry in report.structure["untraced"] if entry["module"] == "middle")
    assert entry["type"] == "Branching" and "x.sum() > 0" in entry["source"]["code"]


def test_a_probe_is_asked_only_where_its_implementation_matches(register):
    register("absent", nn.Tanh, lambda site: torch.tanh, available=lambda: "libtanh is missing")
    register("unmatched", nn.Softsign, lambda site: torch.tanh, available=lambda: pytest.fail("it was probed"))
    fast = forced(nn.Sequential(conv(), nn.Tanh()).eval(), image())
    assert {"name": "absent", "reason": "libtanh is missing"} in autolayout.report_of(fast).plan["unavailable"]
    assert "absent" not in [layer["implementation"] for layer in layers_of(fast)]


def test_a_channels_last_input_is_advised_only_where_the_caller_can_pass_one():
    class Caller(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(conv(8, 8), conv(8, 8))

        def forward(self, x):
            return self.body(x.contiguous() if x.abs().sum() > 0 else x)

    def advised(model, x):
        conversions = autolayout.profile(model.eval(), x).structure["conversions"]
        return any("channels_last input" in entry["suggestion"] for entry in conversions)

    converted = image().contiguous(memory_format=torch.channels_last)
    assert advised(Caller().body, image())
    assert not advised(Caller().body, converted) and not advised(Caller(), converted)


def test_each_further_call_has_its_own_barriers(record):
    main, inference = record["plan"]["calls"]
    assert main["structure"] is None
    assert {entry["op"] for entry in inference["structure"]["barriers"]} == {"view"}


@pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
def test_a_quantized_model_is_called_quantized():
    quantized = pytest.importorskip("torch.ao.nn.quantized")
    model = nn.Sequential(quantized.Quantize(0.1, 0, torch.quint8), quantized.Conv2d(8, 8, 3), quantized.DeQuantize())
    assert "is quantized" in autolayout.report_of(forced(model.eval(), image())).plan["reason"]
