"""The one walker over nests of tensors."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from autolayout.core.arguments import tensors_in


class Base:
    __slots__ = ("__hidden", "unset")

    def __init__(self, value):
        self.__hidden = value


class Slots(Base):
    __slots__ = ("shown",)

    def __init__(self, first, second):
        super().__init__(second)
        self.shown = first


@dataclasses.dataclass
class Fields:
    first: object
    second: object


class Registered:
    """Only its pytree registration reaches its tensors."""

    def __init__(self, *tensors):
        self.read = lambda: list(tensors)


pytree.register_pytree_node(Registered, lambda node: (node.read(), None), lambda values, _: Registered(*values))


class Twice(dict):
    def __init__(self, first, second):
        super().__init__(first=first)
        self.first, self.second = first, second


def cyclic(first, second):
    nest = [first, {"second": second}]
    nest[1]["all"] = nest
    return nest


def beside_a_module(first, second):
    return collections.deque([first, nn.Linear(1, 1), "text", second])


@pytest.mark.parametrize("make", [Slots, Fields, Registered, Twice, cyclic, beside_a_module])
def test_each_tensor_is_found_once_and_in_order(make):
    first, second = torch.zeros(1), torch.ones(1)
    assert list(map(id, tensors_in((make(first, second),)))) == [id(first), id(second)]
