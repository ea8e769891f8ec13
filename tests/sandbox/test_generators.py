"""The global generators, in a process where another thread is alive."""

import contextlib
import random
import threading

import numpy as np
import pytest
import torch
from numpy.random import rand as renamed

from autolayout.sandbox.generators import generators_kept, own_draws, random_state, seed
from tests.support import Between, assert_fast, forced, image

CPU = torch.device("cpu")
DRAWS = {
    "python": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "numpy by another name": lambda: renamed(),
    "torch": lambda: torch.rand(1, dtype=torch.float64).item(),
}


@contextlib.contextmanager
def loader(draw=None):
    """Another thread, which draws for as long as the block lasts."""
    stop, drawn = threading.Event(), []

    def load():
        while not stop.wait(0.0005):
            drawn.extend([draw()] if draw else [])

    thread = threading.Thread(target=load)
    thread.start()
    try:
        yield drawn
    finally:
        stop.set()
        thread.join()


OPERATORS = {
    "dropout": lambda x: torch.nn.functional.dropout(x, 0.5),
    "fused dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "rand": lambda x: torch.rand(x.shape),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(9, x.shape),
    "randperm": lambda x: torch.randperm(len(x)),
    "bernoulli": lambda x: torch.empty_like(x).bernoulli_(0.5),
    "multinomial": lambda x: x.multinomial(9),
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("alone", [False, True])
def test_draws_repeat_after_seeding_and_leave_the_global_generator_alone(name, alone):
    x, before, results = torch.ones(64), torch.get_rng_state(), []
    with contextlib.nullcontext() if alone else loader(), generators_kept(CPU):
        for run in range(2):
            seed(CPU)
            seeded = random_state(CPU)
            with own_draws(is_first_run=not run):
                results.append((OPERATORS[name](x), OPERATORS[name](x)))
            assert random_state(CPU) != seeded
            assert alone or torch.equal(torch.get_rng_state(), before)
    assert torch.equal(results[0][0], results[1][0]) and not torch.equal(*results[0])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("theirs", "training"), [("python", True), ("numpy", True), ("torch", False), ("torch", True)])
def test_a_loader_never_repeats_itself_during_optimize(theirs, training):
    model, x = Between(torch.nn.Dropout()).train(training), image()
    before = torch.get_rng_state()
    with loader(DRAWS[theirs]) as drawn:
        fast = forced(model, x)
    assert len(set(drawn)) == len(drawn) > 0
    assert theirs == "torch" or torch.equal(torch.get_rng_state(), before)
    assert_fast(fast)
