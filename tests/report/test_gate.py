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
    [failure] = check(data, records.optimized()).failures
    assert "not compared" in failure.message and "--allow-skipped" in failure.suggestion
    outcome = check(data, records.optimized(), allow_skipped=True)
    assert outcome.headline == "Check passed, with 1 comparison skipped"
    data["structure"]["barriers"].append(records.barrier("body"))
    assert check(data, records.optimized(), allow_skipped=True).failures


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
    assert [failure.layer for failure in outcome.failures] == ["", "nms", "body", "stem", "head"]
    text = terminal.gate(outcome)
    for fact in (
        "net.py:7: h.view(-1)",
        "stem: gained 2 transposes (3 to 5)",
        "net.py:20",
        "1 layout copy",
        "body: gained 1 barrier and 1 conversion (view)",
        "5 failures",
    ):
        assert fact in text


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
    assert len(check(data, raced(1.5), max_slowdown=1000).failures) == 1
    outcome = check(data, raced(1.5), max_slowdown=0, allow_skipped=True)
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


def test_an_unmeasured_figure_fails_even_if_skipping_is_allowed():
    data = {**records.optimized(), "speedup": None}
    assert check(data, records.optimized(), max_slowdown=10, allow_skipped=True).failures


@pytest.mark.parametrize("lose", [lambda data: data.update(structure=None), lambda data: data["before"].pop("copies")])
def test_a_baseline_that_lacks_a_part_fails(lose):
    baseline = records.optimized()
    lose(baseline)
    assert check(records.optimized(), baseline).failures
    assert not check(records.optimized(), baseline, allow_skipped=True).failures


@pytest.mark.parametrize("remaining_only", [False, True])
def test_a_build_that_lost_its_kernels_fails(remaining_only):
    data = records.optimized()
    data["plan"]["unavailable"] = [{"name": "never_used", "reason": "no GPU"}]
    assert not check(data, records.optimized(), remaining_only=remaining_only).failures
    data["plan"]["unavailable"].append({"name": "onednn_packed", "reason": "the library was not built"})
    [failure] = check(data, records.optimized(), remaining_only=remaining_only, allow_skipped=True).failures
    assert "onednn_packed" in failure.message and "not built" in failure.message


@pytest.mark.parametrize("name", ["Net", "Other"])
def test_a_baseline_of_another_model_is_an_error(name):
    baseline = records.optimized(("a", "b"))
    baseline["model"]["name"] = name
    for step in baseline["steps"]:
        step["parameters"] = 5
    with pytest.raises(InputError, match=f"the baseline is of {name}"):
        check(records.optimized(), baseline)


def test_a_renamed_model_is_compared_and_noted():
    data = records.optimized()
    data["model"]["name"] = "Renamed"
    outcome = check(data, records.optimized())
    assert outcome.headline == "Check passed" and "Renamed" in outcome.notes[0]


def test_what_training_and_inference_both_gain_is_listed_once():
    data = records.trained()
    data["structure"]["barriers"] += [records.barrier("body"), records.barrier("body")]
    inference = data["plan"]["calls"][1]["structure"]
    inference["barriers"] = list(data["structure"]["barriers"])
    inference["untraced"].append({"module": "nms", "type": "Suppress"})
    messages = [failure.message.split(".")[0] for failure in check(data, records.trained()).failures]
    assert messages == ["gained 2 barriers (view)", "is not traced (Suppress) in inference"]


def test_an_untraced_line_is_blamed_and_not_what_follows_from_it():
    data, line = records.optimized(), records.source(7, "assert x.sum() > 0")
    data["structure"]["untraced"] += [{"module": name, "type": "Block", "source": line} for name in ("", "body")]
    data["structure"]["conversions"].append({"module": "body.0", "op": "conv2d", "to": "channels_last"})
    assert [failure.layer for failure in check(data, records.optimized()).failures] == ["body"]


def test_the_inference_half_may_not_slow_down_or_lose_its_plan():
    data = records.trained()
    verdict = data["plan"]["modes"]["inference"]
    verdict["speedup"] = {**verdict["speedup"], "vs_original": records.ratio(1.1)}
    assert "in inference fell from 1.50x to 1.10x" in check(data, records.trained()).notes[0]
    failures = check(data, records.trained(), max_slowdown=5).failures
    assert failures and all("in inference" in failure.message for failure in failures)
    verdict.update(applied=False, speedup=None)
    [failure] = check(data, records.trained(), remaining_only=True).failures
    assert "plan in inference is no longer used" in failure.message


def test_a_call_that_is_no_longer_planned_fails():
    [failure] = check(records.optimized(), records.with_calls()).failures
    assert "decode" in failure.message


@pytest.mark.parametrize(
    ("report", "baseline", "limits", "passes"),
    [
        (records.program(), None, {"min_share": 90}, True),
        (records.program(899), None, {"min_share": 90}, False),
        (records.program(exit_code=1), None, {"min_share": 50}, False),
        (records.program(convolution_calls={"optimized": 0, "total": 0}), None, {"min_share": 0}, False),
        (records.program(850), records.program(), {}, True),
        (records.program(849), records.program(), {}, False),
        (records.program(899), records.program(), {"max_share_drop": 0}, False),
    ],
)
def test_a_program_is_gated_on_its_share(report, baseline, limits, passes):
    outcome = check(report, baseline, **limits)
    assert (outcome.headline == "Check passed", not outcome.failures) == (passes, passes)


@pytest.mark.parametrize(
    ("report", "baseline", "limits"),
    [
        (records.program(), None, {"min_speedup": 1}),
        (records.program(), None, {"max_transpose_share": 5}),
        (records.program(), records.program(), {"remaining_only": True}),
        (records.program(), records.program(), {"max_slowdown": 5}),
        (records.program(), records.optimized(), {}),
        (records.program(), records.program(command=["other.py"]), {}),
        (records.optimized(), records.program(), {}),
        (records.optimized(), None, {"min_share": 0}),
    ],
)
def test_a_gate_for_another_kind_of_report_is_an_error(report, baseline, limits):
    with pytest.raises(InputError):
        check(report, baseline, allow_skipped=True, **limits)
