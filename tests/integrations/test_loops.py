import copy
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn, optim

import autolayout
from tests.support import Net, assert_close, assert_fast, assert_same, forced, image

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.05, momentum=0.9),
    # A large eps, or these would turn the rounding in a gradient of zero into a full step.
    "adam": lambda p: optim.Adam(p, 0.01, eps=1e-3),
    "fused_adam": lambda p: optim.Adam(p, 0.01, eps=1e-3, fused=True),
    "rmsprop": lambda p: optim.RMSprop(p, 0.003, eps=1e-3),
    "adagrad": lambda p: optim.Adagrad(p, 0.01, eps=1e-3),
}
SCHEDULES = {
    "step": lambda optimizer: optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    "cosine": lambda optimizer: optim.lr_scheduler.CosineAnnealingLR(optimizer, 3),
}


def train(model, optimizer, schedule="step", amp=False):
    """Accumulation, clipping, a smaller last batch, EMA, and validation after each epoch."""
    torch.manual_seed(5)
    x, y, results = image(11), torch.randint(10, (11,)), []
    scheduler, scaler = SCHEDULES[schedule](optimizer), torch.amp.GradScaler("cpu", 128.0, enabled=amp)
    average = optim.swa_utils.AveragedModel(model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.5))
    for _ in range(2):
        model.train()
        for index, (inputs, labels) in enumerate(zip(x.split(3), y.split(3), strict=True)):
            with torch.autocast("cpu", torch.bfloat16, enabled=amp):
                loss = F.cross_entropy(model(inputs), labels)
            scaler.scale(loss).backward()
            if index % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                average.update_parameters(model)
        scheduler.step()
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=amp):
            results += [model.eval()(x), average.eval()(x)]
    return [results, dict(model.state_dict())]


@pytest.mark.parametrize(("built", "schedule"), [("before", "step"), ("after", "cosine")])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_loop_ends_where_the_originals_does(name, built, schedule):
    model = Net()
    model.stem[0].requires_grad_(False)
    twin, early = copy.deepcopy(model), OPTIMIZERS[name](model.parameters())
    fast = forced(model, image())
    got = train(fast, early if built == "before" else OPTIMIZERS[name](fast.parameters()), schedule)
    assert_close(got, train(twin, OPTIMIZERS[name](twin.parameters()), schedule), 2e-3)
    assert_fast(fast)


def test_autocast_with_a_grad_scaler():
    model = Net()
    twin, fast = copy.deepcopy(model), forced(model, image(), autocast=torch.bfloat16)
    got, want = (train(m, OPTIMIZERS["sgd"](m.parameters()), amp=True) for m in (fast, twin))
    assert_close(got, want, 0.1)
    assert_fast(fast)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("library", ["torch", "safetensors"])
def test_checkpoints_and_optimizer_state_pass_both_ways(tmp_path, library, backwards):
    source, target = (Net(), forced(Net(), image()))[:: -1 if backwards else 1]
    first, second = (OPTIMIZERS["fused_adam"](model.parameters()) for model in (source, target))
    train(source, first)
    save, load = (
        (torch.save, torch.load) if library == "torch" else (safetensors.torch.save_file, safetensors.torch.load_file)
    )
    save(source.state_dict(), tmp_path / "weights")
    torch.save(first.state_dict(), tmp_path / "optimizer")
    target.load_state_dict(load(tmp_path / "weights"))
    second.load_state_dict(torch.load(tmp_path / "optimizer"))
    assert_close(train(target, second), train(source, first), 2e-3)


@pytest.mark.filterwarnings("error::autolayout.FallbackWarning")
def test_unfreezing_later_keeps_the_fast_path():
    model = Net()
    model.stem.requires_grad_(False)
    twin, fast = copy.deepcopy(model), forced(model, image())
    assert_same(fast.requires_grad_(), twin.requires_grad_(), image())
    assert autolayout.fallbacks(fast) == {}


def test_importing_autolayout_imports_no_framework():
    code = "import sys; from autolayout import optimize; assert not {'lightning', 'composer'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
