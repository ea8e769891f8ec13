"""apply_channels_last under fused optimizers, and the conversion's own edge cases."""

import copy

import pytest
import torch
from torch import nn

import autolayout
from autolayout.core.layout import to_channels_last
from tests.support import assert_close, conv

OPTIMIZERS = {
    "AdamW": {"eps": 1e-4},
    "Adam": {"eps": 1e-4, "amsgrad": True},
    "SGD": {"momentum": 0.9},
    "Adagrad": {"eps": 1e-4},
}


def take_step(model, optimizer, seed):
    optimizer.zero_grad(set_to_none=seed % 2 == 0)
    model(torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(seed))).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("order", ["converted in mid-run", "state loaded later", "model copied later"])
def test_a_fused_optimizer_takes_the_same_steps(name, order):
    def optimizer_of(model, fused):
        return getattr(torch.optim, name)(model.parameters(), lr=0.01, fused=fused, **OPTIMIZERS[name])

    twin = nn.Sequential(conv(3, 8), nn.Tanh(), conv(8, 4, 1), conv(4, 4))
    model, reference = copy.deepcopy(twin), optimizer_of(twin, False)
    optimizer = optimizer_of(model, True)
    take_step(twin, reference, 0)
    take_step(model, optimizer, 0)
    checkpoint = copy.deepcopy(optimizer.state_dict())
    autolayout.apply_channels_last(model)
    if order == "model copied later":
        model = copy.deepcopy(model)
    if order != "converted in mid-run":
        optimizer = optimizer_of(model, True)
        optimizer.load_state_dict(checkpoint)
    for seed in (1, 2):
        take_step(twin, reference, seed)
        take_step(model, optimizer, seed)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert_close(list(model.parameters()), list(twin.parameters()))


def test_a_fused_optimizer_takes_a_gradient_that_was_assigned_in_another_layout():
    model = autolayout.apply_channels_last(conv())
    before, model.weight.grad = model.weight.detach().clone(), torch.randn(model.weight.shape)
    torch.optim.SGD([model.weight], lr=1, fused=True).step()
    assert_close(model.weight.detach(), before - model.weight.grad)


def test_converting_a_tensor_whose_memory_was_freed_raises():
    x = torch.randn(2, 3, 4, 4)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not allocated"):
        to_channels_last(x)
