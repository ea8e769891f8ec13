"""Every public method of GraphModule works or refuses clearly, also where the model already was one."""

import copy
import dataclasses
import importlib
import io
import pickle
from unittest import mock

import pytest
import torch
from torch import fx, nn

import autolayout
from tests.support import (
    CONV,
    Between,
    Net,
    assert_close,
    assert_fast,
    assert_same,
    conv,
    forced,
    image,
    norm,
    runners,
    with_variants,
)


class Guarded(Net):
    def forward(self, x):
        x.mul_(2)
        return super().forward(x if x.shape[-1] > 6 else -x)


@pytest.fixture(scope="module")
def planned():
    return forced(Guarded().eval(), image())


@pytest.fixture
def models(planned):
    fast = copy.deepcopy(planned)
    return fast, copy.deepcopy(autolayout.unwrap(fast))


def negate_output(graph):
    output = graph.output_node()
    with graph.inserting_before(output):
        output.args = (graph.call_function(torch.neg, output.args),)
    return graph


def test_these_tests_cover_every_public_name():
    public = {name for name in vars(fx.GraphModule) if not name.startswith("_")} - set(dir(nn.Module))
    assert public <= {
        *("graph", "code", "recompile", "print_readable", "to_folder"),
        *("add_submodule", "delete_submodule", "delete_all_unused_submodules"),
    }


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
def test_the_dead_code_pass_keeps_guards_writes_and_the_refresh(models):
    fast, twin = models
    fast.graph.eliminate_dead_code()
    assert "refresh_weights" in fast.recompile().src
    assert_same(fast, twin, image())
    for model in models:
        model.stem[0].weight.data.neg_()
    assert_same(fast, twin, image())
    assert_fast(fast)
    assert_same(fast, twin, image(size=4))


@torch.no_grad()
def test_an_assigned_graph_runs_and_cannot_lose_the_refresh(models):
    fast, twin = models
    graph, x = negate_output(copy.deepcopy(fast.graph)), image()
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or "refresh" not in node.name)
    fast.graph = graph
    for _ in range(2):
        assert_close(fast(x.clone()), -twin(x.clone()))
        for model in models:
            model.stem[0].weight.data.neg_()
    assert fast.graph is graph and "neg" in fast.code


@torch.no_grad()
def test_an_edit_is_never_lost_in_silence(models):
    fast, _ = models
    negate_output(fast.graph)
    fast.recompile()
    fast(image())
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps, autolayout.unwrap, torch.jit.script):
        with pytest.raises(ValueError, match="edits"):
            duplicate(fast)
    with pytest.raises(ValueError, match="edits"):
        fast(image(size=4))  # another branch
    fast.stem[0].weight = nn.Parameter(-fast.stem[0].weight)
    with pytest.raises(ValueError, match="edits"):
        fast(image())


def test_a_plan_that_is_not_used_is_not_shown_and_cannot_be_edited(models):
    fast, twin = models
    variants = [dataclasses.replace(r.variant, enabled=False) for r in runners(fast)]
    unused = with_variants(twin, variants)
    assert CONV not in unused.code and "conv2d" in unused.code
    for model in (unused, with_variants(twin, [])):
        model.recompile()
        negate_output(model.graph)
        with pytest.raises(ValueError, match="own forward"):
            model.recompile()


@torch.no_grad()
def test_the_other_methods(models, tmp_path):
    fast, twin = models
    assert CONV in fast.print_readable(print_output=False)
    fast.delete_all_unused_submodules()
    assert list(fast.state_dict()) == list(twin.state_dict())
    assert fast.add_submodule("extra.inner", nn.Tanh()) and fast.delete_submodule("extra")
    x = image()
    assert_close(fx.Interpreter(fast).run(x.clone()), twin(x.clone()))
    assert_same(fast, twin, x)
    assert_fast(fast)
    with pytest.raises(ValueError, match="unwrap"):
        fast.to_folder(tmp_path / "folder")
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="unwrap"), torch.package.PackageExporter(io.BytesIO()) as exporter:
        exporter.save_pickle("models", "fast.pkl", fast)


@torch.no_grad()
def test_an_edit_that_the_guards_would_pass_over_is_refused(models):
    fast, _ = models
    output = fast.graph.output_node()
    fast.add_submodule("squash", nn.Tanh())
    with fast.graph.inserting_before(output):
        output.args = (fast.graph.call_module("squash", output.args),)
    fast.graph.eliminate_dead_code()
    with pytest.raises(ValueError, match=r"squash.*optimize it again"):
        fast.recompile()


def traced():
    return fx.symbolic_trace(nn.Sequential(conv(), norm(), nn.ReLU(), conv()).eval())


def replicate(model):
    """DataParallel's own function, with clones for the copies to the GPUs."""
    module = importlib.import_module("torch.nn.parallel.replicate")
    with mock.patch.multiple(
        module,
        _get_device_index=lambda device, *args, **kwargs: device,
        _broadcast_coalesced_reshape=lambda ts, devices, detach=False: [[t.clone() for t in ts] for _ in devices],
    ):
        return module.replicate(model, [0, 1])


@pytest.mark.parametrize("make", [Net, traced])
def test_data_parallel_leaves_the_model_whole_and_its_gradients_arrive(make):
    model, x = make().train(), image()
    fast = forced(model, x)
    first, second = replicate(fast)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert all(a is not b for a, b in zip(first.children(), second.children(), strict=True))
    got, want = (torch.autograd.grad(each(x).square().sum(), list(fast.parameters())) for each in (first, model))
    assert_close(got, want)
    assert_same(fast, copy.deepcopy(model), x, tolerance=1e-3)
    assert_fast(fast)


def test_a_traced_model_keeps_its_plan_through_recompile_copy_and_pickle():
    model = traced()
    fast = forced(model, image())
    assert isinstance(fast, type(model)) and fast.graph.owning_module is fast
    fast.recompile()
    fast.delete_all_unused_submodules()
    stream = io.BytesIO()
    torch.save(fast, stream)
    for each in (
        fast,
        copy.copy(fast),
        copy.deepcopy(fast),
        torch.load(io.BytesIO(stream.getvalue()), weights_only=False),
    ):
        for _ in range(2):
            assert_same(each, model, image())
        assert_fast(each)
        assert any(runner.nbytes() for runner in runners(each))


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("side", [0, 1], ids=["optimized", "original"])
@torch.no_grad()
def test_an_edit_to_a_traced_model_affects_both_objects(side, nested):
    model, x = nn.Sequential(traced()).eval() if nested else traced(), image()
    both, want = [forced(model, x), model], model(x)
    edited = both[side][0] if nested else both[side]
    negate_output(edited.graph)
    edited.recompile()
    for each in (*both, *map(copy.deepcopy, both), forced(both[0], x)):
        assert_close(each(x), -want)


@pytest.mark.slow
def test_an_exported_module():
    x = image()
    model = torch.export.export(Net().eval(), (x,)).module()
    fast = forced(model, x)
    fast.recompile()
    with torch.no_grad():
        for each in (fast, copy.deepcopy(fast), autolayout.unwrap(fast)):
            assert_close(each(x), model(x))
        assert_close(fast(x), model(x))
    assert_fast(fast)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_fx_quantization_calibrates_through_the_optimized_model():
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    x = image()
    prepared = quantize_fx.prepare_fx(Between(nn.ReLU()).eval(), get_default_qconfig_mapping(), (x,))
    twin = copy.deepcopy(prepared)
    fast = forced(prepared, x)
    assert_same(fast, twin, x)
    quantized = quantize_fx.convert_fx(fast)
    assert_close(quantized(x), quantize_fx.convert_fx(twin)(x), 0.05)
    assert_close(forced(quantized, x)(x), quantized(x))
