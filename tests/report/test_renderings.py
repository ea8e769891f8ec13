import contextlib
import copy
import re
from html import unescape

import pytest

from autolayout.errors import InputError
from autolayout.report import Report, gate, html, markdown, picture, schema, summary, terminal, wording
from autolayout.report.gate_result import Failure, GateResult
from tests.report import records


def renderings(data):
    page = re.sub(r"<(style|script)>.*?</\1>", "", Report(data).to_html(), flags=re.DOTALL)
    return {
        "text": terminal.details(schema.complete(data)),
        "markdown": Report(data).to_markdown(),
        "html": unescape(re.sub(r"<[^>]+>", " ", page)),
    }


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_every_rendering_has_the_verdict_and_what_is_left(form):
    text = renderings(records.optimized())[form]
    for fact in (
        "1.50x faster",
        "1.45 to 1.55",
        "1.20x",
        "12 → 3",
        "2.50 MB",
        "Test CPU",
        "net.py:12",
        "reshape",
    ):
        assert fact in text
    left = text[text.index("What is left") :]
    assert left.index("Decode") < left.index("x.view(n, -1)"), "costliest first"


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_a_trace_report_breaks_the_transposes_down_and_ends_with_advice(form):
    text = renderings(records.traced())[form]
    facts = ["20.0% of kernel time", "1.25x", "nchwToNhwcKernel", "aten::cudnn_convolution", "forward", "2, 8, 16, 16"]
    for fact in [*facts, "stem", "Layout copies", "nhwcAddPaddingKernel", "rank1.json"]:
        assert text.index(fact) < text.index("What to do next") < text.index("Switch the model")


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
@pytest.mark.parametrize("make", [records.optimized, records.traced])
def test_not_measured_is_never_shown_as_zero(make, form):
    data = make()
    for side in ("before", "after"):
        if data[side]:
            data[side] = {**records.profile({}), "measured": False, "reason": "the profiler gave no kernels"}
    text = renderings(data)[form]
    assert "not measured" in text and "profiler gave no kernels" in text
    assert not re.search(r"No layout transposes|\b0 transposes|Transposes\W+0\b|→ 0|\b0\.0%", text)


def test_both_modes_of_a_training_plan_are_shown():
    data = records.optimized(modes=("training", "inference"))
    data["plan"]["modes"]["inference"]["speedup"] = {"vs_original": records.ratio(2.25)}
    shown = renderings(data)
    assert all("1.50x faster" in text and "In inference: 2.25x faster" in text for text in shown.values())
    assert "Layers in training" in shown["html"] and "Layers in inference" in shown["html"]


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_other_calls_sizes_and_limits_are_shown(form):
    text = " ".join(re.sub(r"[\\`]", "", renderings(records.with_calls())[form]).split())
    for fact in (
        "At a second size, float32[1,3,24,24]",
        "0.80x the original's speed (95% interval 0.75 to 0.85) and 0.70x the one-liner's",
        "at the sample's size only",
        "In decode(float32[1,4,8,8]): 3.25x faster",
        "accepts no other size",
        "3 of 4",
        "gradients in forward(float32[2,3,16,16]) could not be compared",
        "native_b",
        "1 candidate ran out of memory: matmul on decoder.up",
    ):
        assert fact in text
    assert text.count("The library was not built") == 1


def test_another_call_has_its_own_layers_on_the_page():
    text = renderings(records.with_calls())["html"]
    assert text.index("Layers in forward") < text.index("Layers in decode") < text.index("self.decoder.up")


def test_a_report_without_the_optional_fields_shows_none_of_them():
    for text in renderings(records.optimized()).values():
        assert not re.search("second size|Calls|Not available|out of memory|Not fully checked", text)


def test_candidates_are_listed_with_times_and_refusals():
    text = renderings(records.optimized())["html"]
    assert "onednn_packed, channels_last: 50.0 µs" in text
    assert "matmul, channels_last: unavailable, the kernel is not 1x1" in text


def test_a_plan_that_lost_claims_no_speed_up_and_leaves_no_conversions():
    data = records.optimized()
    data["plan"].update(applied=False, reason="the plan lost the race")
    for text in renderings(data).values():
        assert "runs its own code" in text and "lost the race" in text and "faster" not in text
    assert [item.kind for item in summary.leftovers(schema.complete(data))] == ["untraced", "barrier"]


@pytest.mark.parametrize("form", ["markdown", "html"])
def test_a_kernel_time_that_rose_under_a_speed_up_is_explained(form):
    data = records.optimized()
    assert "Kernel time rose" not in renderings(data)[form]
    data["after"]["kernels"]["time_us"] = 12_000.0
    assert "Kernel time rose, but it is from one step" in renderings(data)[form]


def test_other_figures_that_point_against_the_verdict_are_explained():
    data = records.optimized()
    data["speedup"]["vs_one_liner"] = records.ratio(0.8)
    data["speedup"]["times_us"]["autolayout"] = 9500.0
    text = renderings(data)["html"]
    assert "the one-liner is faster" in text and "speed varied" in text
    data = {**records.traced(), "before": records.profile({}, kernel_us=160.0)}
    assert "other layout work take 50.0%" in renderings(data)["text"]


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_a_compared_report_leads_with_what_changed(form):
    data = records.optimized()
    data["speedup"]["vs_original"] = records.ratio(1.1)

    def lead():
        text = renderings(Report(data).compared_with(Report(records.optimized())).data)[form]
        return text[: text.index("1.10x faster")]

    assert "Worse than the baseline: speed-up" in lead() and "1.50x" in lead()
    data["structure"]["barriers"].append(records.barrier("body", 7, "h.view(-1)"))
    assert "1 regression since the baseline" in lead() and "net.py:7" in lead()


@pytest.mark.parametrize(
    ("report", "baseline", "headline"),
    [
        (records.optimized(), records.optimized(), "No regression since the baseline"),
        (records.traced(), records.traced(), "No regression since the baseline"),
        (records.program(500), records.program(), "1 regression since the baseline"),
        (records.optimized(), records.program(), "Not compared with the baseline"),
    ],
)
def test_the_comparison_is_saved_with_the_report(tmp_path, report, baseline, headline):
    Report(report).compared_with(Report(baseline)).save(tmp_path / "r")
    saved = Report.load(tmp_path / "r.json")
    assert str(saved).startswith(headline) and headline in saved.to_html()
    assert saved.to_markdown().splitlines()[2] == f"**{headline}.**"


def test_the_changes_stay_text():
    data = Report(records.optimized(("a", "b", "c", "d", "e"))).compared_with(Report(records.traced())).data
    data["changes"].update(figures=[dict.fromkeys(("label", "old", "new"), "")], regressions=[{"message": ""}])
    data["changes"] = {**records.renamed(data["changes"], "<img src=x>\x1b"), "tone": "plain"}
    assert not re.search("<img|\x1b", Report(data).to_html() + Report(data).to_markdown())


def test_a_failing_one_liner_is_named():
    data = records.optimized()
    data["speedup"].update(vs_one_liner=None, one_liner_error="view size is not compatible")
    assert all("view size is not compatible" in text for text in renderings(data).values())


@pytest.mark.parametrize("make", [records.optimized, records.with_calls, records.traced])
def test_names_stay_text(make):
    name = "<img src=x>|*a* [b](c) `\x1b[2J\r\n# h\u202e"
    data = schema.complete(records.renamed(make(), name))
    outcome = GateResult([Failure(name, name, records.source(1, name), name)], [name], [name])
    texts = [
        terminal.details(data),
        terminal.steps(data),
        terminal.gate(outcome),
        markdown.gate(outcome, data["model"]["name"], [], ""),
    ]
    for text in texts:
        assert not re.search("[\x1b\r\u202e]|^# h", text, re.MULTILINE)
    assert not re.search("[\x1b\r\u202e]|<img", Report(data).to_html())
    comment = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable("table").render(texts[-1])
    assert not re.search(r"<(img|a|em|h1)\b", comment)
    assert wording.printable(name) in unescape(comment)


@pytest.mark.parametrize("modes", [("inference",), ("training", "inference")])
def test_a_2000_layer_report_stays_small(modes):
    data = records.optimized(
        [f"backbone.encoder.stages.{i // 200}.blocks.{i // 5}.conv{i % 5}" for i in range(2000)], modes
    )
    data["structure"]["barriers"] = [records.barrier(f"block{i}") for i in range(500)]
    page = Report(data).to_html()
    assert len(page.encode()) < 2_000_000
    assert page.count("<tr><td data-v=") == 2000
    assert ("1,000 costliest of 2,000 layers" in page) == (len(modes) == 2)
    assert len(Report(data).to_markdown()) < 5000


def draw(modules):
    plan = schema.complete(records.optimized(modules))["plan"]
    return picture.draw(plan["layers"], plan["conversions"])


def test_the_picture_colours_regions_and_marks_conversions():
    drawn = draw(["a", "b", "c"])
    assert [(box.label, box.colour) for box in drawn.boxes] == [
        ("a", picture.colour(0)),
        ("b", picture.colour(0)),
        ("c", "plain"),
    ]
    [marker] = drawn.markers
    assert drawn.boxes[1].x + drawn.box_width < marker.x < drawn.boxes[2].x


def test_a_large_graph_is_folded_by_module():
    drawn = draw([f"net.block{i // 20}.conv{i}" for i in range(400)])
    assert [(box.label, box.caption) for box in drawn.boxes] == [(f"net.block{i}", "20 layers") for i in range(20)]


@pytest.mark.parametrize("name", [str, lambda _: ""], ids=["flat", "functional"])
def test_a_graph_with_no_nesting_is_folded_too(name):
    drawn = draw([name(i) for i in range(1000)])
    assert 8 <= len(drawn.boxes) <= picture.MAX_BOXES
    assert sum(box.transposes for box in drawn.boxes) == 3000


def test_steps_lists_each_call():
    lines = terminal.steps(schema.complete(records.optimized())).splitlines()
    tensor = "float32[2,8,16,16]"
    assert lines[2].split() == ["stem", "Conv2d", tensor, tensor, "1,000", "channels_last", "120", "µs"]
    assert lines[-1].endswith("not measured")


@pytest.mark.parametrize("replacement", [None, 0, "", [], {}])
def test_damaged_optional_fields_are_refused_or_rendered(replacement):
    original = records.with_calls()
    original["plan"]["calls"].reverse()
    starts = [("plan", "calls"), ("plan", "unavailable"), ("plan", "modes", "inference", "second_size")]
    chosen = [path for path in paths(original) if len(path) < 6 and any(path[: len(s)] == s for s in starts)]
    accepted = list(damaged(original, chosen, replacement))
    assert accepted and all(all(renderings(data).values()) for data in accepted)


def damaged(original, chosen, replacement):
    """Yield each copy with one value replaced that validation accepts."""
    for *parents, key in chosen:
        data = node = copy.deepcopy(original)
        for parent in parents:
            node = node[parent]
        node[key] = replacement
        with contextlib.suppress(InputError):
            yield schema.complete(data)


def paths(value, prefix=()):
    children = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, child in children:
        yield (*prefix, key)
        yield from paths(child, (*prefix, key))


@pytest.mark.parametrize("make", [lambda: records.optimized(("a", "b")), records.traced], ids=["optimize", "trace"])
@pytest.mark.parametrize("replacement", [None, 0, "", [], {}])
def test_whatever_validation_accepts_can_be_rendered_and_gated(make, replacement):
    original, accepted = make(), 0
    baseline = schema.complete(original)
    for report in damaged(original, paths(original), replacement):
        try:
            result = gate.check(report, baseline, max_transpose_share=5, min_speedup=1, max_slowdown=5)
            gate.check(baseline, report, max_slowdown=5)
        except InputError:
            continue
        with contextlib.suppress(InputError):
            gate.check(report, baseline, remaining_only=True)
            gate.check(baseline, report, remaining_only=True)
        assert terminal.details(report) and terminal.steps(report) and markdown.gate(result, "net", [], "")
        assert html.render(report).endswith("</html>")
        accepted += 1
    assert accepted
