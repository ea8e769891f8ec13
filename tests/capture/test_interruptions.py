"""Hooks, asserts, log lines and stores run from inside one graph: once, in order, and never during planning."""

import collections
import copy
import functools
import logging
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autolayout
from tests.capture.support import captured
from tests.support import assert_close, assert_fast, assert_same, conv, forced, image, norm, runners

log = logging.getLogger("interrupted_model")
SEEN = []
TABLE = {}


@pytest.fixture(autouse=True)
def _fresh():
    SEEN.clear()
    TABLE.clear()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.relu, self.b = conv(), norm(), nn.ReLU(inplace=True), conv()
        self.scale, self.calls = 1.0, 0

    def middle(self, y):
        return y

    def forward(self, x):
        y = self.middle(self.norm(self.a(x)))
        return self.b(self.relu(y)) * self.scale + x


def network(block=Block, training=False):
    torch.manual_seed(0)
    return nn.Sequential(conv(), block(), block(), conv()).train(training)


def assert_one_graph(fast):
    assert autolayout.report_of(fast).data["structure"]["untraced"] == []
    assert_fast(fast)


def conversions(fast):
    return sum(len(runner.emitted.conversions) for runner in runners(fast) if not runner.variant.is_part)


class Asserts(Block):
    def middle(self, y):
        assert not torch.isnan(y).any(), "not a number"
        return y


class Raises(Block):
    def middle(self, y):
        if not y.isfinite().all():
            raise ValueError(f"not a number in {tuple(y.shape)}")
        return y


class Logs(Block):
    def middle(self, y):
        log.warning("shape %s, mean %.3f", y.shape, y.mean().item())
        print(f"{type(self).__name__} {len(y)} {y.view(-1)[5]:.3f}")
        return y


class Stores(Block):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


class StoresInside(Block):
    def middle(self, y):
        self.last = y
        SEEN.append(y.detach().clone())
        TABLE["mean"] = y.mean((2, 3))
        return self.last


class LogsAVariable(Block):
    def middle(self, y):
        low = y.min().item()
        high = float(y.detach().max())
        print(f"{low:.2f} to {high:.2f}")
        is_bad = y.isnan().any()
        torch._assert(not is_bad, "not a number")
        return y


class Counts(Block):
    def middle(self, y):
        self.calls += 1
        if self.calls % 2 == 0:
            with torch.no_grad():
                peak = y.abs().max()
                print(f"{peak:.3f}")
        return y


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("block", [Asserts, Raises, Logs, Stores, StoresInside, LogsAVariable, Counts])
def test_a_statement_runs_in_the_graph_as_it_does_in_the_model(block, training, capsys, caplog):
    model, twin = network(block, training), network(block, training)
    fast = forced(model, image())
    watched = capsys.readouterr().out.count("\n"), len(caplog.records), len(SEEN)
    assert max(watched) <= 2 * (1 + training)  # each of two blocks, once for each mode
    for x in (image(), image(), image(3, size=7)):
        outcomes = []
        for each in (fast, twin):
            SEEN.clear(), TABLE.clear(), caplog.clear()
            with torch.set_grad_enabled(training):
                out = each(x)
            tensors = [out, *SEEN, *TABLE.values(), getattr(each[1], "last", x), *each.buffers()]
            if training:
                tensors += torch.autograd.grad(out.square().sum(), [each[0].weight, getattr(each[1], "last", out)])
            records = [(record.getMessage(), record.funcName, record.lineno) for record in caplog.records]
            outcomes.append((tensors, ([t.stride() for t in tensors], capsys.readouterr().out, records, each[1].calls)))
        assert_close(outcomes[0][0], outcomes[1][0], 1e-3)
        assert outcomes[0][1] == outcomes[1][1]
    assert_one_graph(fast)


@pytest.mark.parametrize(("block", "error"), [(Asserts, AssertionError), (Raises, ValueError)])
def test_a_failed_check_raises_the_models_own_error_after_what_came_before_it(block, error):
    model, twin = network(block, True), network(block, True)
    fast = forced(model, image())
    for each in (fast, twin):
        with pytest.raises(error, match="not a number") as caught:
            each(image() * torch.nan)
        assert (caught.traceback[-1].name, str(caught.traceback[-1].path)) == ("middle", __file__)
        assert [each[index].norm.num_batches_tracked.item() for index in (1, 2)] == [1, 0]
    assert_one_graph(fast)


@pytest.mark.parametrize("values", [[1.0, 2.0], [torch.inf, -torch.inf], [3e38, 3e38], [0.0, torch.nan]])
@torch.no_grad()
def test_a_test_for_finite_values_keeps_its_meaning(values, capsys):
    class Tests(nn.Module):
        def forward(self, x):
            if torch.isnan(x).any():
                print("nan")
            if not torch.isnan(x).any():
                print("no nan")
            if torch.any(x.isinf()):
                print("inf")
            if not x.isfinite().all().item():
                print("not finite")
            if x.isfinite().all():
                print("finite")
            return x + 1

    fast, capture = captured(Tests().eval(), torch.zeros(2))
    capsys.readouterr()
    printed = [(each(torch.tensor(values)), capsys.readouterr().out)[1] for each in (fast, Tests())]
    assert printed[0] == printed[1]
    assert (capture.untraced, autolayout.fallbacks(fast)) == ([], {})


def test_a_check_of_all_elements_needs_no_conversion_and_is_reported():
    fast = forced(network(Asserts), image())
    assert conversions(fast) == conversions(forced(network(), image()))
    report = autolayout.report_of(fast)
    lines = [barrier["source"]["code"] for barrier in report.data["structure"]["barriers"]]
    assert lines == ['assert not torch.isnan(y).any(), "not a number"'] * 2


class Collector:
    def __init__(self):
        self.by_device, self.shapes = collections.defaultdict(collections.OrderedDict), {}

    def collect(self, name, *args):
        x = args[-1]
        if isinstance(x, tuple):
            x = x[0]
        self.by_device[x.device][name] = x
        if name not in self.shapes:
            self.shapes[name] = []
        self.shapes[name].append(x.shape[0])
        SEEN.append(x)

    def __call__(self, module, args, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: SEEN.append(gradient))
        return output


def add_hooks(model):
    collector = Collector()
    model[1].a.register_forward_hook(lambda module, args, out: SEEN.append(out))
    model[1].norm.register_forward_hook(functools.partial(collector.collect, "before the ReLU overwrites it"))
    model[2].register_forward_pre_hook(functools.partial(collector.collect, "input"))
    model[2].register_forward_hook(collector)
    model[2].b.register_forward_hook(lambda module, args, out: SEEN.extend([args[0], out.view(-1)]))
    model[3].register_forward_hook(lambda module, args, out: setattr(module, "out", out))
    model[0].register_forward_hook(lambda module, args, out: TABLE.__setitem__(module, out))
    return model


@pytest.mark.parametrize("training", [False, True])
def test_hooks_see_what_they_would_see_in_the_model(training):
    model, twin = add_hooks(network(training=training)), add_hooks(network(training=training))
    fast, x, outcomes = forced(model, image()), image(), []
    assert len(SEEN) == (11 if training else 5)  # one watched call for each mode
    for each in (fast, twin):
        SEEN.clear()
        with torch.set_grad_enabled(training):
            out = each(x)
        if training:
            (out.square().sum() + SEEN[0].square().sum()).backward()
            SEEN.append(each[0].weight.grad)
        outcomes.append([out, *SEEN, each[3].out, TABLE[each[0]]])
    assert_close(*outcomes, 1e-3)
    assert [t.stride() for t in outcomes[0][:6]] == [t.stride() for t in outcomes[1][:6]]
    assert_one_graph(fast)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_the_same_interruptions(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    def make():
        return Checkpointed(conv(), add_hooks(network(StoresInside, True)))

    model = make()
    twin = make()
    twin.load_state_dict(model.state_dict())
    fast, x, outcomes = forced(model, image()), image(), []
    for each in (fast, twin):
        SEEN.clear()
        each(x).square().sum().backward()
        outcomes.append([each[0].weight.grad, *SEEN])
    assert_close(*outcomes, 1e-3)
    assert [entry["module"] for entry in autolayout.report_of(fast).data["structure"]["untraced"]] == [""]
    assert reentrant or autolayout.fallbacks(fast) == {}


def later(action):
    """Return a hook that does nothing until it is told to."""

    def hook(module, args, out):
        if TABLE:
            return action(module, out)

    return hook


def rescale(module, out):
    module.owner[0].scale = 3.0


def overwrite(module, out):
    out[:, 0] = 0


def accumulate(module, out):
    out += 1


def through_a_list(module, out):
    SEEN.append(module)
    SEEN[-1].weight.data.mul_(2)


def through_a_loop(module, out):
    for each in module.owner:
        each.eval(), each.relu.register_forward_hook(lambda m, args, y: y + 1)


@pytest.mark.parametrize(
    "action",
    [
        rescale,
        overwrite,
        accumulate,
        through_a_list,
        through_a_loop,
        lambda module, out: out * 2,
        lambda module, out: out[:1],
        lambda module, out: print(out.mul_(2).dim()),
        lambda module, out: print(torch.abs(out, out=out).dim()),
        lambda module, out: vars(module.owner[0]).update(scale=2.0),
        lambda module, out: module.owner[0].__dict__.update(scale=2.0),
        lambda module, out: module.owner[0]._modules.update({"relu": module}),
        lambda module, out: module.owner[0].relu._forward_hooks.update({99: lambda m, args, y: y + 1}),
    ],
)
@pytest.mark.parametrize("is_swapped_in", [False, True])
@torch.no_grad()
def test_a_hook_that_starts_to_interfere_is_right_at_once(action, is_swapped_in):
    model, twin, x = network(), network(), image()
    for each in (model, twin):
        each[1].a.owner = [each[1]]
    first = later(lambda module, out: SEEN.append(out)) if is_swapped_in else later(action)
    handle = model[1].a.register_forward_hook(first)
    fast, capture = captured(model, x)
    assert (capture.untraced == []) == is_swapped_in
    fast(x)
    handle.remove()
    for each in (model, twin):
        each[1].a.register_forward_hook(later(action))
    TABLE["now"] = True
    for _ in range(2):
        assert_close(fast(x), twin(x))


class ReadsAnothersStore(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.last_layer = Stores(), conv()

    def forward(self, x):
        return self.last_layer(self.block(x)) + self.block.last


class ReadsItsList(Block):
    def middle(self, y):
        SEEN.append(1)
        return y * len(SEEN)


class KeepsThePrevious(Block):
    def middle(self, y):
        previous = getattr(self, "last", y)
        self.last = y.clone()
        return y + previous


class Branches(Block):
    def middle(self, y):
        if y.sum() > 0:
            y = y * 2
        return y


class StoresAGrowingList(Block):
    def middle(self, y):
        found = [y]
        self.found = found
        found.append(y * 2)
        return y + len(self.found)


class LogsAPassingSetting(Block):
    def middle(self, y):
        self.scale = 2.0
        SEEN.append(self.scale)
        self.scale = 1.0
        return y


class Catches(Block):
    def middle(self, y):
        assert y.max() < 50
        return y

    def forward(self, x):
        try:
            return super().forward(x)
        except AssertionError:
            return x


@pytest.mark.parametrize(
    "block",
    [ReadsAnothersStore, ReadsItsList, KeepsThePrevious, Branches, StoresAGrowingList, LogsAPassingSetting, Catches],
)
@torch.no_grad()
def test_code_that_the_rest_depends_on_stays_in_python(block):
    model, twin = network(block), network(block)
    fast, capture = captured(model, image())
    assert capture.untraced[0].module == ""
    inputs = [image(), image() * -1000, image() * 1000]
    outcomes = []
    for each in (fast, twin):
        SEEN.clear()
        outcomes.append([*map(each, inputs), torch.tensor([0.0, *SEEN])])
    assert_close(*outcomes)


@torch.no_grad()
def test_a_stored_tensor_keeps_its_attributes():
    class Tags(Block):
        def middle(self, y):
            self.last = y
            y.tag = "middle"
            return y

    fast, _ = captured(network(Tags), image())
    fast(image())
    assert fast[1].last.tag == "middle"


@torch.no_grad()
def test_a_hook_that_overwrites_a_store_before_it_is_read_back():
    class ReadsLater(Block):
        def forward(self, x):
            self.last = self.a(x)
            return self.b(x) + self.last

    def hook(module, args, out):
        if TABLE:
            module.owner[0].last = out

    model, x = ReadsLater().eval(), image()
    model.b.owner = [model]
    model.b.register_forward_hook(hook)
    fast, _ = captured(model, x)
    TABLE["now"] = True
    assert_close(fast(x), model.b(x) * 2)


@torch.no_grad()
def test_planning_on_demand_repeats_no_effect_and_a_copy_keeps_its_own():
    fast, x = autolayout.optimize(add_hooks(network(StoresInside)), plan_after=0, strategy="channels_last"), image()
    for call in range(1, 5):
        fast(x)
        assert len(SEEN) == 7 * call
    with autolayout.coverage() as covered:
        fast(x)
    assert covered.optimized == covered.total == 6
    other, last = copy.deepcopy(fast), fast[1].last
    other(x * 2)
    assert fast[1].last is last
    assert not torch.equal(other[1].last, last)


def test_a_warning_names_the_models_line_and_a_disabled_log_call_is_no_interruption():
    class Warns(Block):
        def middle(self, y):
            log.debug("%s", y.shape)
            warnings.warn("old", stacklevel=1)
            return y

    with pytest.warns(UserWarning, match="old"):
        fast = forced(network(Warns), image())
    with pytest.warns(UserWarning, match="old") as caught, torch.no_grad():
        fast(image())
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert len(autolayout.report_of(fast).data["structure"]["barriers"]) == 2
    assert_one_graph(fast)


def test_a_file_that_was_edited_since_its_import_is_not_trusted(tmp_path):
    source = "def middle(self, y):\n    self.last = y * 2\n    return y\n"
    file, namespace = tmp_path / "edited.py", {"__name__": "edited"}
    file.write_text(source.replace("2", "3"))
    exec(compile(source, str(file), "exec"), namespace)
    model = network(type("Edited", (Block,), {"middle": namespace["middle"]}))
    twin = copy.deepcopy(model)
    fast, capture = captured(model, image())
    assert capture.untraced
    assert_same(fast, twin, image())
    assert_close(fast[1].last, twin[1].last)


@torch.no_grad()
def test_races_and_replays_of_a_saved_plan_repeat_no_effect(tmp_path):
    x, path = image(), tmp_path / "plan.json"
    autolayout.optimize(add_hooks(network(StoresInside)), x, budget=0.2)
    assert len(SEEN) == 7
    autolayout.report_of(forced(add_hooks(network(StoresInside)), x)).save(path)
    SEEN.clear()
    fast = autolayout.optimize(add_hooks(network(StoresInside)), x, plan=path)
    fast(x)
    assert len(SEEN) == 2 * 7
    assert_one_graph(fast)
