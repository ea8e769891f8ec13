"""Whole blocks of hybrid networks run as one native call, at other sizes and under autocast too."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autolayout
from autolayout.implementations.native import library
from autolayout.implementations.native.planner import region
from tests.support import Net, assert_fast, assert_same, conv, forced, image, layers_of, operators

pytestmark = pytest.mark.skipif(library.why_unavailable() is not None, reason=str(library.why_unavailable()))
WIDTH = 32


class Block(nn.Module):
    """A function of one feature map, between convolutions."""

    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.last = function, conv(3, WIDTH), conv(WIDTH, 5)
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.bias, self.gain = nn.Parameter(torch.randn(4, 16, 16)), nn.Parameter(torch.randn(WIDTH))
        self.token, self.batch_norm = nn.Parameter(torch.randn(1, 1, WIDTH)), nn.BatchNorm1d(WIDTH)
        self.attention, self.group_norm = nn.MultiheadAttention(WIDTH, 4), nn.GroupNorm(4, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 48, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def heads(self, tokens):
        return self.qkv(tokens).reshape(*tokens.shape[:2], 3, 4, -1).permute(2, 0, 3, 1, 4).unbind(0)

    def forward(self, x):
        return self.last(self.function(self, self.first(x)))


def on_tokens(function):
    return lambda m, x: function(m, x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)


def merged(heads):
    return heads.transpose(1, 2).flatten(2)


def shifted_windows(m, x):
    batch, _, height, width = x.shape
    padded = F.pad(m.norm(x.permute(0, 2, 3, 1)), (0, 0, 0, -width % 4, 0, -height % 4)).roll((-2, -2), (1, 2))
    rows, columns = padded.shape[1] // 4, padded.shape[2] // 4
    q, k, v = m.heads(padded.view(batch, rows, 4, columns, 4, -1).transpose(2, 3).contiguous().view(-1, 16, WIDTH))
    windows = m.out(merged((q * 0.3 @ k.transpose(-2, -1) + m.bias).softmax(-1) @ v))
    whole = windows.view(batch, rows, columns, 4, 4, -1).transpose(2, 3).reshape(padded.shape).roll((2, 2), (1, 2))
    return x + whole[:, :height, :width].permute(0, 3, 1, 2)


def class_token(m, tokens):
    tokens = torch.cat([m.token.expand(tokens.shape[0], -1, -1), tokens], 1)
    return (tokens + m.gain * m.out(merged(F.scaled_dot_product_attention(*m.heads(m.norm(tokens))))))[:, 1:]


def linear_attention(m, tokens):
    q, k, v = m.heads(tokens)
    out = q.relu() @ (k.relu().transpose(-1, -2) @ F.pad(v.float(), (0, 1), value=1.0))
    return merged(out[..., :-1] / (out[..., -1:] + 1))


def across_channels(m, tokens):
    q, k, v = (part.transpose(2, 3) for part in m.heads(tokens))
    weights = (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).transpose(2, 3) * m.bias[:, :1, :1]).softmax(-1)
    return (weights @ v).permute(0, 3, 1, 2).flatten(2)


def split_attention(m, x):
    parts = x.reshape(x.shape[0], 2, -1, *x.shape[2:])
    gates = m.out(x.mean((2, 3))).view(x.shape[0], 2, -1).softmax(1)
    return torch.cat([(parts * gates[..., None, None]).sum(1)] * 2, 1)


def response_norm(m, x):
    lengths = x.norm(p=2, dim=(2, 3), keepdim=True)
    return x + m.gain.view(-1, 1, 1) * (x * (lengths / (lengths.mean(1, keepdim=True) + 1e-6)))


def written_norm(m, x):
    mean = x.mean(1, keepdim=True)
    return (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6) * m.gain[:, None, None]


def multihead(m, x):
    tokens = x.flatten(2).permute(2, 0, 1)
    return (
        m.attention(tokens, tokens[::2], tokens[1::2][:1].expand_as(tokens[::2]))[0].permute(1, 2, 0).reshape(x.shape)
    )


def masked_by_position(m, x):
    """The mask and the grid are made from sizes, and the bias from weights by way of an in-place ReLU."""
    rows, columns = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
    zones = ((rows >= x.shape[2] - 3).long() * 2 + (columns > 1)).flatten()
    mask = (zones[:, None] - zones).float().masked_fill(zones[:, None] != zones, -100.0)
    q, k, v = m.heads((x + (rows / x.shape[2]).sin()).flatten(2).transpose(1, 2))
    scale = m.out(m.token).relu_().flatten()[:4, None, None]
    weights = (q @ k.mT * scale + m.bias[:, :1, :1] + mask + mask).softmax(-1)
    return merged(weights @ v).transpose(1, 2).reshape(x.shape)


BLOCKS = {
    "masks made from sizes": masked_by_position,
    "shifted windows": shifted_windows,
    "class token": on_tokens(class_token),
    "linear attention": on_tokens(linear_attention),
    "attention across channels": on_tokens(across_channels),
    "split attention": split_attention,
    "response norm": response_norm,
    "a norm written by hand": written_norm,
    "norms of tokens": on_tokens(
        lambda m, t: m.batch_norm(m.group_norm(t.transpose(1, 2)).mT.flatten(0, 1)).view_as(t)
    ),
    "MultiheadAttention": multihead,
    "TransformerEncoder": on_tokens(lambda m, tokens: m.encoder(tokens)),
}


def native_only(fast, x):
    with torch.no_grad():
        operators(fast, x)  # which plans for a profiler
        counts = operators(fast, x)
    heavy = ("mm", "softmax", "attention", "norm", "convolution", "aten::add", "aten::mul")
    return counts[region.LABEL], [name for name in counts if any(word in name for word in heavy)]


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_one_call_at_every_size(name):
    model = Block(BLOCKS[name]).eval()
    fast, broken = forced(model, image(2, 3)), image(3, 3)
    broken[1, 0, 4, 4] = math.nan
    for x in (image(2, 3), image(1, 3, 7), torch.randn(4, 3, 10, 16)):
        assert_same(fast, model, x)
        assert native_only(fast, x) == (1, []), fast.code
    assert_same(fast, model, broken)
    for parameter in model.parameters():
        parameter.data.mul_(1.25)
    assert_same(fast, model, image(2, 3))
    assert_fast(fast)


def test_a_tensor_made_from_sizes_is_new_in_each_call_if_others_can_write_to_it():
    class Grid(Block):
        def forward(self, x):
            y, columns, rows = self.first(x), torch.arange(x.shape[3]) / 2, torch.arange(x.shape[2]) / 3
            y = self.last(y + columns + rows[:, None] + torch.rand(x.shape[3]))
            return y * rows.mul_(2)[:, None], columns[1:]

    model = Grid(None).eval()
    fast = forced(model, image(2, 3))
    for _ in range(2):
        assert_same(fast, model, image(2, 3))
        with torch.no_grad():
            fast(image(2, 3))[1].add_(1)
    assert_fast(fast)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.out = nn.Conv1d(1, WIDTH, 40, 20), nn.Linear(WIDTH, 3)

    def forward(self, wave, mask):
        x = F.gelu(self.stem(wave[:, None])).transpose(1, 2).unflatten(2, (2, -1)).transpose(1, 2)
        return self.out(merged(F.scaled_dot_product_attention(x, x, x, mask)))


def test_a_mask_from_the_call_may_hide_every_key():
    model, wave = Masked().eval(), torch.randn(2, 420)
    mask = torch.arange(20) < torch.tensor([13, 0]).view(2, 1, 1, 1)
    fast = forced(model, (wave, mask))
    assert_same(fast, model, wave, mask)
    assert_same(fast, model, wave, ~mask)
    with torch.no_grad():
        assert not [name for name in operators(fast, wave, mask) if "attention" in name]


class Attends(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.stem, self.attention = conv(3, WIDTH), nn.MultiheadAttention(WIDTH, 4, batch_first=batch_first)

    def forward(self, x, masked=False):
        tokens = self.stem(x).flatten(2).transpose(1, 2)
        return self.attention(tokens, tokens, tokens, key_padding_mask=tokens[..., 0] > 0.5 if masked else None)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(("batch_first", "masked"), [(True, False), (False, False), (True, True)])
def test_multihead_attention_returns_torchs_weights_and_strides(batch_first, masked, batch):
    model = Attends(batch_first).eval()
    fast = forced(model, (image(batch, 3, 6), masked))
    assert_same(fast, model, image(1, 3, 5), masked)
    assert_same(fast, model, image(2, 3, 6), masked)
    # With a mask, torch's fused path gives other values than the one that a trace sees.
    assert bool(autolayout.report_of(fast).structure["untraced"]) == masked
    assert masked or "native_attention" in {layer["implementation"] for layer in layers_of(fast)}


class Mixed(Net):
    def forward(self, x):
        features = self.features(x)
        return features, features[:, 2:5], features.float().softmax(1), self.head(features.mean((2, 3)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [Mixed, lambda: nn.Sequential(conv(8, 3), Block(BLOCKS["class token"]))])
def test_under_autocast_the_float32_kernels_run_and_results_keep_their_dtypes(make, dtype):
    model = make().eval()
    with torch.autocast("cpu", dtype):
        fast = forced(model, image())
        for x in (image(), image(1, 8, 9)):
            assert_same(fast, model, x, tolerance=0.03)
        with torch.no_grad():
            counts = operators(fast, image())
    assert counts[region.LABEL] and not counts["aten::convolution"] and not counts["aten::linear"]
    assert_fast(fast)
