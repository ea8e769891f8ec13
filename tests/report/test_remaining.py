"""`check --remaining-only`."""

import pytest

from autolayout.errors import InputError
from autolayout.report import gate, schema
from tests.report import records

LONGER = ("stem", "body.0", "body.1", "extra", "head")


def check(report, baseline=None, remaining_only=True):
    baseline = schema.complete(baseline or records.optimized())
    return gate.check(schema.complete(report), baseline, remaining_only=remaining_only)


def blamed(report, baseline=None):
    return [failure.layer for failure in check(report, baseline).failures]


def layer_of(data, module):
    return next(layer for layer in data["plan"]["layers"] if layer["module"] == module)


def copies(**counts):
    by_module = {name: records.stat(count, 9.0) for name, count in counts.items()}
    return {**records.stat(sum(counts.values()), 9.0), "by_module": by_module}


def longer():
    data = records.optimized(LONGER)
    data["steps"][-1]["parameters"] = records.optimized()["steps"][-1]["parameters"]
    data["steps"][-2]["parameters"] = 7
    return data


def test_a_layer_whose_transposes_the_plan_removes_fails_only_without_the_flag():
    assert [failure.layer for failure in check(longer(), remaining_only=False).failures] == ["extra"]
    assert check(longer()).headline == "Check passed"


def test_a_conversion_may_move_to_a_new_edge_of_the_region_but_not_multiply():
    data = records.optimized()
    moved = {**records.barrier("tail", 30, "return self.tail(x)"), "op": "conv2d", "to": "original"}
    data["structure"]["conversions"] = [moved]
    assert check(data, remaining_only=False).failures and not blamed(data)
    data["structure"]["conversions"] += records.optimized()["structure"]["conversions"]
    assert blamed(data) == ["tail"]


def test_barriers_and_untraced_modules_still_fail():
    data = records.optimized()
    data["structure"]["barriers"].append(records.barrier("body", 7, "h.view(-1)"))
    data["structure"]["untraced"].append({"module": "nms", "type": "Suppress"})
    assert blamed(data) == ["nms", "body"]


@pytest.mark.parametrize("module", ["decode", "stem"], ids=["untraced", "planned alike"])
def test_a_transpose_that_is_left_fails(module):
    data = {**records.optimized(), "after": records.profile({"head": 3, module: 2})}
    [failure] = check(data).failures
    assert (failure.layer, failure.message) == (module, "gained 2 transposes after optimizing (0 to 2).")


def test_what_timing_chose_is_a_note_and_no_failure():
    data = {**records.optimized(), "after": records.profile({"head": 3, "stem": 3})}
    layer_of(data, "stem").update(layout="original", implementation="torch")
    data["after"]["copies"] = copies(**{"head": 1, "body.0": 1})
    result = check(data)
    assert not result.failures and "more transposes in stem" in result.notes[0]


def test_a_new_layer_that_cannot_be_converted_fails():
    data = {**longer(), "after": records.profile({"head": 3, "extra": 3})}
    layer_of(data, "extra").update(layout="original", implementation="torch", candidates=[])
    assert blamed(data) == ["extra"]


def test_a_copy_that_the_model_itself_makes_fails():
    data = longer()
    data["after"]["copies"] = copies(head=1, extra=1)
    assert not blamed(data)
    data["before"]["copies"] = copies(head=1, extra=1)
    assert blamed(data) == ["extra"]


def test_a_plan_that_is_no_longer_used_fails():
    data = records.optimized()
    data["plan"].update(applied=False, reason="no plan passed verification")
    [failure] = check(data).failures
    assert "No plan passed verification" in failure.message


def test_a_race_that_noise_left_undecided_fails_neither_way():
    data = records.optimized()
    data["plan"]["applied"] = False
    data["speedup"]["vs_original"] = records.ratio(1.1, spread=0.3)
    data["after"] = {**data["before"], "copies": copies()}
    assert not blamed(data) and "no longer used" in check(data).notes[0]
    assert not blamed(records.optimized(), data)


def test_a_noisy_race_does_not_excuse_the_loss_of_a_large_speed_up():
    data, baseline = records.optimized(), records.optimized()
    data["plan"]["applied"] = False
    data["speedup"]["vs_original"] = records.ratio(1.1, spread=0.3)
    baseline["speedup"]["vs_original"] = records.ratio(3.0)
    assert blamed(data, baseline) == [""]


def test_a_new_conversion_fails_at_its_cause_and_not_where_it_runs():
    data = records.optimized()
    data["structure"]["conversions"].append({**records.barrier("body", 7, "h.view(-1)"), "to": "original"})
    data["after"]["copies"] = copies(**{"head": 1, "body.1": 1})
    assert blamed(data) == ["body"]


def test_an_unmeasured_result_fails():
    [failure] = check({**records.optimized(), "after": records.unmeasured()}).failures
    assert "not measured" in failure.message


def test_a_report_that_optimized_nothing_is_an_error():
    with pytest.raises(InputError, match="the report has no optimized model"):
        check(records.traced(), records.traced())
