import dataclasses

import pytest
import torch
from torch import nn

from autolayout.sandbox import inputs
from autolayout.sandbox.subject import Workload, perturb_weights
from tests.support import Net, conv, image


def test_a_step_on_a_copy_leaves_the_model_and_the_sample_alone():
    model, x = nn.Sequential(nn.ReLU(inplace=True), Net()), image()
    workload = Workload(model, ((x,), {}), x.device, None, "training")
    twin = workload.copy()
    workload.step(twin, workload.sample())
    assert all(p.grad is not None for p in twin.parameters()) and twin[1].stem[1].num_batches_tracked == 1
    assert all(p.grad is None for p in model.parameters()) and model[1].stem[1].num_batches_tracked == 0
    assert x.min() < 0


def test_a_step_calls_its_method_in_its_own_state():
    workload = Workload(Net(), ((image(),), {}), torch.device("cpu"), torch.bfloat16, "inference", "features")
    assert not workload.copy().training and dataclasses.replace(workload, module_training=True).copy().training
    output = workload.step(workload.copy(), workload.sample())
    assert (output.shape, output.dtype, output.requires_grad) == ((2, 16, 12, 12), torch.bfloat16, False)


def test_only_values_that_hide_errors_are_replaced():
    model = nn.Sequential(conv(), nn.BatchNorm2d(8))
    nn.init.zeros_(model[1].weight)
    kernel = model[0].weight.clone()
    assert perturb_weights(model)
    assert model[1].weight.min() > 0 and model[1].running_mean.all() and model[1].running_var.std() > 0
    assert torch.equal(model[0].weight, kernel) and not perturb_weights(model)


@pytest.mark.parametrize(
    ("sample", "split"),
    [((1, 2), ((1, 2), {})), ({"x": 1}, ((), {"x": 1})), ({"y": 1}, (({"y": 1},), {})), ([1, 2], (([1, 2],), {}))],
)
def test_a_sample_is_split_by_the_methods_signature(sample, split):
    assert inputs.split_sample(Net(), "features", sample, None) == split
