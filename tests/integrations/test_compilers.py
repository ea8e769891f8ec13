import copy

import pytest
import torch

import autolayout
from tests.support import Net, assert_close, assert_same, image, optimized_pair

pytestmark = pytest.mark.filterwarnings("error::autolayout.FallbackWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("strict", [False, True])
def test_export_has_no_private_operators(strict):
    fast, twin = optimized_pair(Net().eval(), image())
    assert_same(fast, twin, x := image())
    program = torch.export.export(fast, (x,), strict=strict)
    assert {node.target.namespace for node in program.graph.nodes if node.op == "call_function"} == {"aten"}
    assert_close(program.module()(x), twin(x))
    assert_same(fast, twin, x)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_keywords_hooks_and_dynamic_shapes(strict):
    fast, twin = optimized_pair(Anything().eval(), image())
    for model in (fast, twin):
        model.register_forward_hook(lambda module, args, output: -output)
    shapes = {"x": {0: torch.export.Dim.DYNAMIC}, "mask": None}
    program = torch.export.export(fast, (image(),), {"mask": torch.rand(12)}, dynamic_shapes=shapes, strict=strict)
    x, mask = image(5), torch.rand(12)
    assert_close(program.module()(x, mask=mask), twin(x, mask=mask))


class Anything(Net):
    def forward(self, x, scale=2.0, mask=None):
        return self.features(x) * scale if mask is None else self.features(x) * mask


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(tmp_path, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    fast, twin = optimized_pair(Net().eval(), x := image())
    torch.onnx.export(fast, (x,), tmp_path / "net.onnx", input_names=["x"], dynamo=dynamo, verbose=False)
    (got,) = runtime.InferenceSession(tmp_path / "net.onnx").run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(got), twin(x).detach())


@pytest.mark.parametrize("training", [False, True])
def test_the_backend(training):
    for model in (Net().train(training), Net().train(training)):  # Dynamo gives both one graph
        twin = copy.deepcopy(model)
        compiled = torch.compile(model, backend="autolayout", options={"strategy": "channels_last"})
        for batch in (2, 3, 4, 3, 4):
            assert_same(compiled, twin, image(batch))
            for each in (model, twin):
                each.stem[0].weight.data.mul_(0.9)
        x = image(4).requires_grad_(training).clone()
        with torch.set_grad_enabled(training), autolayout.coverage() as seen:
            compiled(x)
        assert seen.optimized == seen.total > 0


def test_a_compiled_model_is_refused():
    with pytest.raises(ValueError, match=r"torch\.compile"):
        autolayout.optimize(torch.compile(Net()), image())


@torch.no_grad()
def test_an_exported_module_is_planned_for_the_callers_grad_mode():
    module = torch.export.export(Net().eval(), (image(),)).module()
    fast = autolayout.optimize(module, image(), strategy="channels_last")
    assert autolayout.report_of(fast).plan["modes"]["inference"]["applied"]
    with autolayout.coverage() as seen:
        output = fast(x := image())
    assert seen.optimized == seen.total == 3
    assert_close(output, module(x))
