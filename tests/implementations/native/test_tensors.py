"""Tensors whose memory is not what their values are must never reach the C."""

import pytest
import torch
from torch import nn

from autolayout.core import layout
from autolayout.implementations.native import library, tensors
from autolayout.implementations.native.ops import moves
from tests.implementations.native.training.support import needs_library
from tests.support import assert_close, assert_same, conv, forced, layers_of, optimized_pair

pytestmark = needs_library


def negated(x):
    """The same values, as a view of their negatives."""
    return torch.complex(x, -x).conj().imag


def kept_from_torch_func(x):
    kept = []
    torch.func.grad(lambda t: kept.append(t * 1) or t.sum())(x)
    return kept[0]


def shrunk(x, nbytes):
    x.untyped_storage().resize_(nbytes)
    return x


ODD = {
    "negative bit": negated,
    "torch.func": kept_from_torch_func,
    "freed": lambda x: shrunk(x, 0),
    "freed view": lambda x: shrunk(x[1:], 0),
    "shrunk": lambda x: shrunk(x, x.nbytes - 4),
    "zeros without memory": lambda x: torch._efficientzerotensor(x.shape),
    "functionalized": torch._to_functional_tensor,
    "double": torch.Tensor.double,
    "meta": lambda x: x.to("meta"),
    "sparse": torch.Tensor.to_sparse,
    "oneDNN": torch.Tensor.to_mkldnn,
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "subclass": lambda x: x.as_subclass(type("Tagged", (torch.Tensor,), {})),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("name", ODD)
def test_an_odd_tensor_has_no_address(name):
    x = torch.randn(2, 3, 4, 4)
    assert tensors.address(x[1:, ::2]) == x[1:].data_ptr()
    odd = ODD[name](x)
    with pytest.raises(RuntimeError, match="cannot read"):
        tensors.address(odd)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.conv, self.norm = nn.Linear(128, 128), conv(4, 8), nn.BatchNorm2d(8)

    def forward(self, x):
        return self.norm(self.conv(self.mix(x))).relu()


@pytest.mark.parametrize("training", [False, True])
def test_inputs_weights_and_gradients_with_the_negative_bit(training):
    model, x = Tokens().train(training), torch.randn(2, 4, 64, 128)
    for parameter in model.parameters():
        parameter.data = negated(parameter.data)
    fast, twin = optimized_pair(model, x)
    assert all(layer["implementation"].startswith("native") for layer in layers_of(fast) if layer["ops"] != ["add"])
    assert_same(fast, twin, x, tolerance=1e-3)
    for parameter in fast.parameters():
        parameter.data = parameter.data.resolve_neg().contiguous()
    with torch.set_grad_enabled(training):
        got, want = fast(negated(x)), twin(x)
    assert_close(got, want)
    if training:
        grad = negated(torch.randn(want.shape).contiguous(memory_format=torch.channels_last))
        assert_close(*(torch.autograd.grad(y, m.mix.weight, grad) for y, m in ((got, fast), (want, twin))), 1e-3)


@pytest.mark.filterwarnings("ignore::autolayout.FallbackWarning")
@torch.no_grad()
def test_an_input_that_was_kept_from_inside_torch_func():
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()).eval(), torch.randn(2, 8, 5, 5)
    assert_close(forced(model, x)(kept_from_torch_func(x)), model(x))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["input", "1.running_var"])
def test_a_tensor_whose_memory_was_freed_raises_as_in_torch(name, training):
    model, x = nn.Sequential(conv(), nn.BatchNorm2d(8)).train(training), torch.randn(2, 8, 5, 5)
    fast = forced(model, x)
    with torch.set_grad_enabled(training):
        fast(x)
        shrunk({"input": x, **model.state_dict()}[name].zero_(), 0)
        try:
            fast(x)
        except RuntimeError:
            return
    pytest.fail("it did not raise", pytrace=False)  # printing the tensor would crash


@pytest.mark.parametrize(
    "shape", [(2, 64, 20, 20), (3, 17, 19, 27), (1, 271, 272), (2, 515, 5, 5), (1, 16, 9, 11, 13), (2, 3, 64, 64)]
)
def test_a_conversion_is_an_exact_copy(shape, monkeypatch):
    calls, call = [], library.call
    monkeypatch.setattr(library, "call", lambda name, *args: (calls.append(name), call(name, *args)))
    monkeypatch.setattr(layout, "_transposer", moves.transpose)
    x = torch.randn(shape)
    there = layout.to_channels_last(x)
    back = layout.to_layout(there, tuple(range(len(shape))))
    assert torch.equal(there, x)
    assert torch.equal(back, x)
    assert (there.stride(1), back.stride()) == (1, x.stride())
    assert calls == ["al_transpose"] * 2 * (shape[1] > 3)


UNLIKE = {
    "another shape": lambda x: x[:1],
    "other strides": lambda x: x.t(),
    "another dtype": lambda x: x.double(),
    "the negative bit": torch._neg_view,
    "no device": lambda x: x.to("meta"),
    "a sparse layout": lambda x: x.to_sparse(),
    "too little memory": lambda x: shrunk(x, x.nbytes - 4),
    "too little memory after its offset": lambda x: shrunk(torch.ones(17)[1:].view(4, 4), x.nbytes),
    "no tensor": lambda x: None,
}


@pytest.mark.parametrize("change", UNLIKE)
def test_a_remembering_test_is_skipped_only_for_tensors_like_those_that_passed(change):
    asked = []
    fits = tensors.remembering(lambda *given: asked.append(given) or len(asked) == 1)
    assert fits(torch.ones(3), None, torch.ones(4, 4)) and fits(torch.ones(3), None, torch.ones(4, 4))
    assert len(asked) == 1
    assert not fits(torch.ones(3), None, UNLIKE[change](torch.ones(4, 4)))
    assert not fits(torch.ones(3), torch.ones(4, 4), None)
