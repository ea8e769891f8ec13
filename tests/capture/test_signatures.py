import copy
import dataclasses
import inspect
from collections import namedtuple

import pytest
import torch
from torch import nn

import autolayout
from tests.support import Between, Net, assert_close, assert_fast, assert_same, conv, forced, image, operators
from tests.support import optimized_pair as pair

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    pixels: torch.Tensor
    scale: float = 1.0


class Anything(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = conv(), conv()

    def forward(self, x, *extra, mask=None, scale=1.0, named=False, **rest):
        y = self.b(self.a(x)) * scale + sum(extra) + sum(rest.values())
        y = y if mask is None else y * mask
        return {"y": y, "both": Pair(y, [x, None])} if named else y


@pytest.mark.parametrize(
    "kwargs", [{}, {"mask": torch.ones(12)}, {"named": True, "scale": 3.0}, {"bias": torch.ones(8, 1, 1)}], ids=str
)
def test_any_signature(kwargs):
    fast, twin = pair(Anything().eval(), (image(), image()), kwargs=kwargs)
    assert_same(fast, twin, image(3), image(3), **kwargs)
    assert_fast(fast)
    assert inspect.signature(fast.forward) == inspect.signature(twin.forward)


def test_a_dict_is_keywords_and_numbers_stay_inputs():
    fast, twin = pair(Anything().eval(), {"x": image(), "scale": 2.0})
    assert_same(fast, twin, image(), scale=5.0)
    assert_fast(fast)


def test_objects_go_in_and_out():
    class Model(Anything):
        def forward(self, batch):
            return Batch(self.b(self.a(batch.pixels)) * batch.scale)

    fast, twin = pair(Model().eval(), Batch(image()))
    with torch.no_grad():
        got, want = (model(batch) for batch in [Batch(image(3))] for model in (fast, twin))
    assert type(got) is Batch
    assert_close(vars(got), vars(want))
    assert_fast(fast)


def test_a_chain_of_modules_functions_and_pairs():
    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.gain = conv(), conv(), nn.Parameter(torch.rand(8, 1, 1))
            self.steps = [self.a, lambda x: (x, x.relu()), (self.b, lambda m, x, y: m(x) + y), (self.gain, torch.mul)]

        def forward(self, *values):
            for step in self.steps:
                result = step[1](step[0], *values) if isinstance(step, tuple) else step(*values)
                values = result if isinstance(result, tuple) else (result,)
            return values[0]

    fast, twin = pair(Chain(), image())
    assert_same(fast, twin, image())
    assert_fast(fast)


def test_a_branch_on_a_shape_is_a_guard_with_one_warning_and_a_count():
    fast, twin = pair(Between(lambda x: x * 2 if x.shape[-1] > 10 else -x).eval(), image())
    assert_same(fast, twin, image(5, size=20))
    assert_fast(fast)
    with pytest.warns(autolayout.FallbackWarning, match="another branch") as caught:
        for _ in range(3):
            assert_same(fast, twin, image(size=6))
    assert len(caught) == 1
    ((reason, count),) = autolayout.fallbacks(fast).items()
    assert count == 3 and "test_signatures.py" in reason


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
def test_calls_unlike_the_sample_run_the_models_own_code():
    fast, twin = pair(Anything().eval(), image())
    assert_same(fast, twin, image(), named=True)
    assert_same(fast, twin, image()[0])
    assert_same(fast, twin, image().contiguous(memory_format=torch.channels_last))
    assert sum(autolayout.fallbacks(fast).values()) == 2


def test_other_entry_points_use_the_plan():
    model, x = Net(64).eval(), image(channels=64)
    twin, fast = copy.deepcopy(model), autolayout.optimize(model, x, strategy="channels_last")
    with torch.no_grad():
        assert_close(fast.features(x), twin.features(x))
        assert operators(fast.features, x)["aten::batch_norm"] == 1  # the stem's; the body's two are folded


def test_a_lazy_module_is_initialised_by_the_sample():
    model = nn.Sequential(nn.LazyConv2d(8, 3), nn.LazyBatchNorm2d(), conv())
    fast = forced(model, image())
    assert model[0].weight is fast[0].weight and model[1].num_batches_tracked == 0
    fast(image())
    assert_fast(fast)
