import pytest
import torch
from torch import nn

from autolayout.sandbox.sizes import resized, second_size
from autolayout.sandbox.subject import Workload
from tests.support import conv, forced, image, plan_of


def workload(model, *args):
    return Workload(model.eval(), (args, {}), torch.device("cpu"), None, "inference")


@pytest.mark.parametrize(
    ("shape", "other"),
    [
        ((8, 3, 224, 224), (4, 3, 160, 160)),
        ((1, 3, 32, 64), (2, 3, 64, 32)),
        ((2, 4, 3, 16, 16), (3, 4, 3, 8, 8)),
        ((4, 80, 3000), (2, 80, 2096)),
        ((2, 8, 1, 1), (3, 8, 1, 1)),
    ],
)
def test_batch_and_resolution_change_and_a_multiple_of_the_stride_stays_one(shape, other):
    (x,), _ = next(resized(((torch.zeros(shape),), {})))
    assert x.shape == other


def test_companions_follow_the_image_and_the_sample_is_untouched():
    x = torch.randn(4, 3, 64, 64).contiguous(memory_format=torch.channels_last).requires_grad_()
    extra = {"mask": torch.ones(4, 1, 8, 8), "text": torch.ones(4, 77, 16), "step": torch.tensor(3), "scale": 2.0}
    (other,), kwargs = next(resized(((x,), extra)))
    assert other.shape == (2, 3, 32, 32) and other.requires_grad
    assert other.is_contiguous(memory_format=torch.channels_last)
    assert (kwargs["mask"].shape, kwargs["text"].shape, kwargs["step"]) == ((2, 1, 4, 4), (2, 77, 16), 3)
    assert x.shape == (4, 3, 64, 64) and extra["mask"].shape == (4, 1, 8, 8)


def test_a_batch_that_indices_may_point_into_only_grows():
    (x, index), _ = next(resized(((image(8), torch.tensor([7, 6])), {})))
    assert len(x[index]) == 2


def graph_calls(model, x):
    whole = workload(model, x)
    return whole.only(whole.watch()[0].calls)


def shapes(calls):
    return [args[0].shape for _, (args, _) in calls.module_calls]


def test_a_model_with_a_fixed_resolution_gets_another_batch():
    model = nn.Sequential(conv(), nn.Flatten(), nn.Linear(8 * 12 * 12, 2))
    assert shapes(second_size(graph_calls(model, image()), [])) == [(3, 8, 12, 12)]


def test_a_model_with_one_size_has_no_second():
    model = nn.Sequential(conv(), nn.Flatten(0), nn.Linear(2 * 8 * 144, 2))
    assert second_size(graph_calls(model, image()), []) is None


def test_a_recorded_size_is_preferred():
    model = conv()
    recorded = [graph_calls(model, image()), graph_calls(model, image(5))]
    assert shapes(second_size(graph_calls(model, image()), [], recorded)) == [(5, 8, 12, 12)]


def test_a_size_that_takes_another_branch_is_passed_over_without_running_that_branch(capsys):
    class Warns(nn.Sequential):
        def forward(self, x):
            if x.shape[-1] != 12:
                print("unusual size")
            return super().forward(x)

    fast = forced(Warns(conv()).eval(), image())
    assert plan_of(fast)["calls"][0]["second_size"]["inputs"] == ["float32[3,8,12,12]"]
    assert not capsys.readouterr().out


def test_a_subclass_is_resized_and_a_sample_without_tensors_is_not():
    class Tagged(torch.Tensor):
        pass

    (x,), _ = next(resized(((image().as_subclass(Tagged),), {})))
    assert type(x) is Tagged and x.shape == (3, 8, 8, 8)
    assert not list(resized((("text", 3), {})))


@pytest.mark.parametrize(("may_halve", "sides"), [(True, [16, 64, 64, 32]), (False, [64, 64, 32])])
def test_a_side_of_32_is_halved_before_it_is_doubled(may_halve, sides):
    samples = resized(((torch.zeros(1, 4, 32, 32),), {}), may_halve)
    assert [args[0].shape[-1] for args, _ in samples] == sides
