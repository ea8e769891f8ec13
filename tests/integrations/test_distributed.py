"""Two gloo ranks on loopback. Each runs this file as a script, once for all the tests."""

import copy
import datetime
import json
import os
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch import nn

import autolayout
from tests.support import Between, Net, assert_close, assert_fast, conv, forced, image, layers_of, operators


def shared_plan(model, sample):
    """The recipe in docs/training.md."""
    plan = [None]
    if dist.get_rank() == 0:
        plan = [autolayout.report_of(autolayout.optimize(model, sample, budget=1, pin={"body.3": "linear_conv"}))]
    dist.broadcast_object_list(plan)
    return autolayout.optimize(model, sample, plan=plan[0])


def train(model):
    torch.manual_seed(dist.get_rank())
    optimizer, results = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for _ in range(3):
        optimizer.zero_grad()
        model.train()(image(4)).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            results += [model.eval()(image()), model(image())]
    return results


def ddp():
    model = Net()
    twin, fast = copy.deepcopy(model), shared_plan(model, image())
    codes = [None, None]
    dist.all_gather_object(codes, (fast.code, [layer["implementation"] for layer in layers_of(fast)]))
    assert codes[0] == codes[1] and "linear_conv" in codes[0][1]
    assert_close(*(train(nn.parallel.DistributedDataParallel(m)) for m in (fast, twin)), 1e-3)
    assert autolayout.fallbacks(fast) == {}


def fsdp(parts=()):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = Net(), init_device_mesh("cpu", (2,))
    twin, fast = copy.deepcopy(model), forced(model, image())
    with torch.no_grad():
        fast.eval()(image())  # fills the weight cache before FSDP takes the weights over
    for root in (fast, twin):
        for name in (*parts, ""):
            fully_shard(root.get_submodule(name), mesh=mesh)
    assert_close(train(fast), train(twin), 1e-3)
    assert operators(fast.train(), image().requires_grad_())["_Convert"] > 0
    if not parts:
        assert_fast(fast)


def fsdp_by_block():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", autolayout.FallbackWarning)
        fsdp(["stem", "body"])


def one_rank_alone():
    """Would hang, or raise at the timeout, if it started a collective."""
    if dist.get_rank() == 0:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(Net())
        assert autolayout.report_of(forced(model, image())).plan["applied"]
        with pytest.raises(ValueError, match="communicates with other ranks"):
            forced(Between(lambda x: (dist.all_reduce(torch.ones(1)), x)[1]), image())


def already_wrapped():
    with pytest.raises(ValueError, match="before wrapping"):
        forced(nn.parallel.DistributedDataParallel(conv()), image())


SCENARIOS = [ddp, fsdp, fsdp_by_block, one_rank_alone, already_wrapped]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.integrations.test_distributed", str(rank), folder],
            cwd=Path(__file__).parents[2], env=environment, stderr=subprocess.PIPE, text=True,
        )
        for rank in range(2)
    ]  # fmt: skip
    try:
        logs = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], logs
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)], "".join(logs)


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_scenario(results, name):
    for rank in results[0]:
        assert rank[name] is None, rank[name]


def test_no_gradient_stride_warning(results):
    assert "strides" not in results[1]


if __name__ == "__main__":
    rank, folder, outcomes = int(sys.argv[1]), Path(sys.argv[2]), {}
    dist.init_process_group("gloo", (folder / "store").as_uri(), datetime.timedelta(seconds=60), 2, rank)
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        try:
            outcomes[scenario.__name__] = scenario()
        except Exception:
            outcomes[scenario.__name__] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()
