import copy
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import autolayout
from tests.support import (
    CONV,
    Net,
    assert_close,
    assert_fast,
    assert_same,
    conv,
    forced,
    image,
    operators,
    optimized_pair,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture
def models():
    return optimized_pair(Net().eval(), image())


def test_it_is_a_graph_module_and_the_users_class_over_the_same_weights():
    model = Net().eval()
    fast = forced(model, image())
    assert isinstance(fast, torch.fx.GraphModule) and isinstance(fast, Net) and type(model) is Net
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    assert list(map(id, fast.buffers())) == list(map(id, model.buffers()))
    assert list(fast.state_dict()) == list(model.state_dict())
    fast.graph.lint()
    assert CONV in fast.code and "conv2d(" not in fast.code and "batch_norm(" not in fast.code


def test_an_edit_to_the_graph_runs_after_recompile(models):
    fast, twin = models
    output = fast.graph.output_node()
    with fast.graph.inserting_before(output):
        output.args = (fast.graph.call_function(torch.neg, output.args),)
    fast.recompile()
    x = image()
    with torch.no_grad():
        assert_close(fast(x), -twin(x))


def test_the_users_own_attributes_and_slices_win():
    model = nn.Sequential(conv(), conv(), conv()).eval()
    model.graph, model.code = "mine", 7
    fast = forced(model, image())
    assert (fast.graph, fast.code) == ("mine", 7)
    assert_same(fast[:2].eval(), model[:2].eval(), image())


def reloaded(model):
    stream = io.BytesIO()
    torch.save(model, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded, lambda fast: forced(copy.deepcopy(fast), image())])
def test_a_copy_is_fast_and_has_weights_of_its_own(models, duplicate):
    fast, twin = models
    other = duplicate(fast)
    assert_same(other, twin, image())
    other.stem[0].weight.data.neg_()
    assert_same(fast, twin, image())
    twin.stem[0].weight.data.neg_()
    assert_same(other, twin, image())
    assert_fast(other)
    with torch.no_grad():
        assert operators(other, image())["aten::batch_norm"] == 0


def test_a_pickle_loads_in_a_new_process(models, tmp_path):
    fast, twin = models
    x = image()
    torch.save((fast, x, twin(x).detach()), tmp_path / "model.pt")
    code = """import sys, torch
fast, x, want = torch.load(sys.argv[1], weights_only=False)
with torch.no_grad():
    torch.testing.assert_close(fast(x), want)
assert "conv2d(" not in fast.code"""
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", code, tmp_path / "model.pt"], cwd=ROOT, check=True
    )


def test_optimizing_again_for_another_mode_keeps_the_weights(models):
    fast, twin = models
    again = forced(fast.train(), image())
    assert again.head.weight is fast.head.weight
    assert_same(again, twin.train(), image())
    assert_same(again.eval(), twin.eval(), image())
    assert_fast(again)


def test_eight_threads_get_right_answers(models):
    fast, twin = models

    def work(x):
        with torch.no_grad():
            return [fast(x) for _ in range(10)]

    inputs = [image(batch % 3 + 1, size=8 + batch) for batch in range(8)]
    with ThreadPoolExecutor(8) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            assert_close(results, [twin(x).detach()] * 10)
    assert_fast(fast)


def test_inference_mode():
    model, x = Net().eval(), image()
    with torch.inference_mode():
        fast = forced(model, image())
        assert_close(fast(x), model(x))
        assert operators(fast, x)["aten::batch_norm"] == 0
    assert_same(fast, model, x)
    assert_fast(fast)


@pytest.mark.parametrize("training", [False, True])
def test_bfloat16_autocast(training):
    fast, twin = optimized_pair(Net().train(training), image(), autocast=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(fast, twin, image(), tolerance=0.2 if training else 0.05)
    assert_fast(fast)


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
def test_eval_mode_with_gradients_gives_right_gradients(models):
    x = image()
    got, want = (torch.autograd.grad(model(x).sum(), list(model.parameters())) for model in models)
    assert_close(got, want)
    assert "no_grad" in next(iter(autolayout.fallbacks(models[0])))


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
def test_to_converts_the_original_too():
    model = Net().eval()
    fast = forced(model, image()).double()
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float64, torch.int64}
    assert_same(fast, model, image().double())
