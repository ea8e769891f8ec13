"""Iterators are rebuilt without being used up, also on the Pythons that do not pickle them."""

import copy
import itertools

import pytest

from autolayout.core import objects


@pytest.mark.parametrize(
    "make",
    [
        itertools.count,
        lambda: itertools.count(0.5, -2),
        lambda: itertools.repeat("a"),
        lambda: itertools.repeat([1], 3),
        lambda: itertools.cycle([1, 2, 3]),
    ],
)
def test_an_endless_iterator_goes_on_from_where_it_is(make):
    original = make()
    next(original)
    rebuild, arguments = objects._itertools_recipe(original)
    twin = rebuild(*copy.deepcopy(arguments))
    assert list(itertools.islice(twin, 7)) == list(itertools.islice(original, 7))


def test_a_generator_starts_again_on_its_arguments():
    def numbers(start, *, step):
        yield from itertools.count(start, step)

    original = numbers(1, step=2)
    next(original)
    twin = objects.restarted(original, copy.deepcopy)
    assert (next(twin), next(twin), next(original)) == (1, 3, 3)
