from types import SimpleNamespace

import pytest

from autolayout.pipeline.plans import is_worth_racing
from autolayout.plan.records import AS_WRITTEN, CHANNELS_LAST, Candidate, Candidates, Choice, Decision, Value

USUAL, OTHER = Choice(CHANNELS_LAST, "usual"), Choice(CHANNELS_LAST, "other")


def plan(*choices):
    return {"graph": {name: Decision(choice, None, None, "") for name, choice in zip("ab", choices, strict=True)}}


@pytest.mark.parametrize(
    ("choice", "time_us", "is_raced"),
    [(OTHER, 97.0, False), (OTHER, 90.0, True), (OTHER, None, True), (AS_WRITTEN, 90.0, True), (USUAL, 100.0, True)],
)
def test_a_plan_is_left_out_only_if_its_times_show_that_it_cannot_beat_the_defaults(choice, time_us, is_raced):
    layer = Candidates((Candidate(USUAL, 100.0, default=True), Candidate(choice, time_us)))
    spaces = {"graph": SimpleNamespace(options={"a": layer, "b": layer}, values=[])}
    assert is_worth_racing(plan(USUAL, USUAL), plan(choice, USUAL), spaces) is is_raced


@pytest.mark.parametrize(("producer", "consumer", "is_raced"), [(None, "a", True), ("a", "b", False)])
def test_conversions_count_for_and_against_a_plan_with_other_layouts(producer, consumer, is_raced):
    layer = Candidates((Candidate(USUAL, 100.0, default=True), Candidate(AS_WRITTEN, 99.0)))
    space = SimpleNamespace(options={"a": layer, "b": layer}, values=[Value(producer, (consumer,), 30.0, 30.0)])
    assert is_worth_racing(plan(USUAL, USUAL), plan(AS_WRITTEN, USUAL), {"graph": space}) is is_raced
