import pytest

from autolayout.errors import InputError
from autolayout.report import gate, schema, terminal
from tests.report import records


def check(report, baseline=None, **limits):
    return gate.check(schema.complete(report), baseline and schema.complete(baseline), **limits)


def raced(median, original_us=9000.0):
    data = records.optimized()
    data["speedup"]["vs_original"] = records.ratio(median)
    data["speedup"]["times_us"]["original"] = original_us
    return data


@pytest.mark.parametrize(("make", "share"), [(records.optimized, 5), (records.traced, 20)])
def test_the_share_is_of_after_or_for_a_trace_of_before(make, share):
    assert not check(make(), max_transpose_share=share).failures
    assert check(make(), max_transpose_share=share - 0.01).failures


def test_min_speedup_allows_for_the_interval():
    assert not check(raced(1.5), min_speedup=1.54).failures
    assert check(raced(1.5), min_speedup=1.56).failures


def test_a_plan_that_is_not_used_counts_as_no_speed_up():
    for median, minimum, fails in ((0.7, 1.0, False), (1.04, 1.02, True)):
        data = raced(median)
        data["plan"]["applied"] = False
        assert bool(check(data, min_speedup=minimum).failures) == fails


def test_not_measured_fails_every_gate_on_that_figure():
    data = {**records.optimized(), "before": records.unmeasured(), "after": records.unmeasured(), "speedup": None}
    outcome = check(data, records.optimized(), max_transpose_share=100, min_speedup=0, max_slowdown=1000)
    assert len(outcome.failures) == 4
    assert all("not measured" in failure.message for failure in outcome.failures)
    assert check(records.optimized(), data).failures


def test_transposes_are_compared_only_on_the_same_processor():
    data = records.optimized()
    data["before"]["transposes"]["by_module"]["stem"]["count"] += 1
    assert check(data, records.optimized()).failures
    data["environment"]["device_name"] = "Another CPU"
    outcome = check(data, records.optimized())
    assert not outcome.failures and any("not compared" in note for note in outcome.notes)


def test_noise_and_a_different_measured_plan_pass():
    data = raced(0.5, 90_000.0)
    data["before"]["transposes"]["by_module"]["stem"]["time_us"] *= 10
    data["after"] = records.profile({"stem": 30})
    data["plan"]["conversions"] *= 5
    assert check(data, records.optimized()).headline == "Check passed"


@pytest.mark.parametrize(
    "edit",
    [
        {"source": records.source(99, "x = x.view(n, -1)")},
        {"source": records.source(12, "y = y.view(b, -1)")},
        {"module": "top"},
    ],
    ids=["moved", "reworded", "renamed"],
)
def test_the_same_barrier_elsewhere_is_no_gain(edit):
    data = records.optimized()
    for part in ("barriers", "conversions"):
        data["structure"][part][0].update(edit)
    assert not check(data, records.optimized()).failures


def test_layers_renumbered_by_an_insertion_are_no_gain():
    assert not check(records.optimized(("stem", "body.1", "body.2", "head")), records.optimized()).failures


def test_the_new_one_of_two_views_in_a_module_is_blamed():
    data = records.optimized()
    data["structure"]["barriers"] = [records.barrier(line=12, code="x = x.view(x.shape)"), records.barrier(line=13)]
    [failure] = check(data, records.optimized()).failures
    assert (failure.layer, failure.source["code"]) == ("head", "x = x.view(x.shape)")


def test_every_gain_is_listed_with_its_layer_and_line():
    data = records.optimized()
    data["before"] = records.profile({"stem": 5, "body.0": 0, "body.1": 3, "head": 3})
    data["before"]["copies"] = {**records.stat(2, 9.0), "by_module": {"head": records.stat(2, 9.0)}}
    data["structure"]["barriers"].append(records.barrier("body", 7, "h.view(-1)"))
    data["structure"]["conversions"].append({**records.barrier("body", 7, "h.view(-1)"), "to": "original"})
    data["structure"]["untraced"].append({"module": "nms", "type": "Suppress"})
    outcome = check(data, records.optimized(), min_speedup=9)
    assert [failure.layer for failure in outcome.failures] == ["", "body", "nms", "body", "stem", "head"]
    text = terminal.gate(outcome)
    for tensor_meta in (
        "net.py:7: h.view(-1)",
        "stem: gained 2 transposes (3 to 5)",
        "net.py:20",
        "1 layout copy",
        "6 failures",
    ):
        assert tensor_meta in text


def test_an_improvement_passes():
    data = records.optimized()
    data["before"] = records.profile({"stem": 1})
    data["structure"] = {"barriers": [], "untraced": [], "conversions": []}
    assert not check(data, records.optimized()).failures


def test_traces_without_modules_are_compared_by_operator():
    old, new = records.traced(), {**records.traced(), "before": records.profile({"stem": 25})}
    for data in (old, new):
        data["before"]["transposes"]["by_module"] = {}
        data["before"]["copies"] = None
    assert [failure.layer for failure in check(new, old).failures] == ["aten::cudnn_convolution"]


@pytest.mark.parametrize(
    ("median", "original_us", "failures"), [(1.42, 9000.0, 0), (1.2, 7200.0, 1), (1.5, 12_000.0, 1), (1.1, 9000.0, 2)]
)
def test_times_are_compared_beyond_their_intervals(median, original_us, failures):
    assert len(check(raced(median, original_us), raced(1.5), max_slowdown=0).failures) == failures
    assert not check(raced(median, original_us), raced(1.5), max_slowdown=50).failures


def test_times_are_not_compared_between_unlike_environments():
    data = raced(1.0)
    data["environment"]["threads"] = 64
    outcome = check(data, raced(1.5), max_slowdown=0)
    assert not outcome.failures
    assert "Times were not compared: the baseline differs in threads." in outcome.notes


@pytest.mark.parametrize("baseline", [records.traced(), records.optimized(modes=("training",))])
def test_a_baseline_of_another_kind_of_run_is_an_error(baseline):
    with pytest.raises(InputError, match="cannot be compared"):
        check(records.optimized(), baseline)


def test_a_baseline_of_another_method_is_an_error():
    data = records.optimized()
    data["model"]["method"] = "decode"
    with pytest.raises(InputError, match="through decode"):
        check(data, records.optimized())
