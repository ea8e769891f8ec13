import csv
import gzip
import io
import itertools
import sys

import pytest

from autolayout.errors import InputError
from autolayout.profiling import nsight
from autolayout.profiling.traces import trace_report
from autolayout.report import Report

TO_NHWC = "void cudnn::ops::nchwToNhwcKernel<__half, __half, float, (bool)0>(cudnn::ops::params_t<T3>, const T1 *)"
HEADER = ["Time (%)", "Total Time (ns)", "Instances", "Avg (ns)", "Name"]
KERNELS = [
    (75.0, 7_500_000, 1200, "sm80_xmma_fprop_implicit_gemm_f16f16_f16f32_f32_nhwckrsc_nhwc"),
    (15.0, 1_500_250, 2400, TO_NHWC),
    (5.0, 499_750, 120, "void cudnn::ops::nhwcToNchwKernel<__half, __half, float>(const T1 *, T2 *)"),
    (5.0, 500_000, 10, "void nhwcAddPaddingKernel<__half, float>(int, int)"),
]


def table(header=HEADER, number="{}".format, scale=1, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n", **dialect})
    writer.writerow(header)
    for percent, time_ns, count, name in KERNELS:
        time = time_ns if scale == 1 else time_ns / scale
        writer.writerow([*map(number, (percent, time, count, round(time_ns / count, 1))), name])
    return text.getvalue()


def grouped(thousands, decimal):
    return lambda value: f"{value:,}".translate({ord(","): thousands, ord("."): decimal})


def titled(time):
    return ["Time(%)", time, "Instances", "Average", "Name"]


API = "Time (%),Total Time (ns),Num Calls,Avg (ns),Name\n100.0,900,3,300.0,cudaLaunchKernel\n"
MEMORY = "Total (MB),Count,Avg (MB),Operation\n1.500,3,0.500,[CUDA memcpy Host-to-Device]\n"
PROCESSING = "Processing [run.sqlite] with [/opt/nsight/reports/cuda_gpu_kern_sum.py]...\n"
FORMS = {
    "as written": table(),
    "lines above": f'[1/8] Executing "stats, twice\nGenerating SQLite file run.sqlite\n{PROCESSING}\n{table()}',
    "among other tables": f"{PROCESSING}{API}\n{PROCESSING}{table()}\n{PROCESSING}{MEMORY}",
    "byte-order mark": table().encode("utf-8-sig"),
    "CRLF": table(lineterminator="\r\n"),
    "CR": table(lineterminator="\r"),
    "semicolons": "sep=;\n" + table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "Unicode text": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "gzip": gzip.compress(table().encode()),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "empty rows": ",,,,\n" + table(lineterminator="\n\n,,,,\n"),
    "empty columns": "".join(f",{line},,\n" for line in table().splitlines()),
    "capitals": table([title.upper() for title in HEADER]),
    "older titles": table(titled("Total Time")),
    "oldest titles": table(titled("Time (ns)")),
    "microseconds": table(titled("Total Time (\N{MICRO SIGN}s)"), scale=1e3),
    "wide brackets": table(titled("Total Time \uff08ns\uff09")),
    "milliseconds": table(titled("Total Time (ms)"), scale=1e6),
    "thousands commas": table(number=grouped(",", ".")),
    "decimal commas": table(number=grouped("", ","), delimiter=";"),
    "thousands points": table(number=grouped(".", ","), delimiter=";"),
    "thousands spaces": table(number=grouped("\N{NARROW NO-BREAK SPACE}", ","), delimiter=";"),
    "thousands apostrophes": table(number=grouped("'", ".")),
    "exponents": table(number="{:.5E}".format),
    "a row of sums": table() + "100.0,10000000,3730,,Total\n",
    "a row of sums that counts the names": table() + "Total,10000000,3730,,4\n",
    "a row of sums in German": table() + "100.0,10000000,3730,2681.0,Ergebnis\n",
    "a row of sums without its percentage": table() + ",10000000,3730,,All kernels\n",
    "a row of sums at the top": table().replace("\n", "\n100.0,10000000,3730,,Grand Total\n", 1),
    "repeated headers": "".join(f"{','.join(HEADER)}\n{row}\n" for row in table().splitlines()[1:]),
    "a label before the sums": table() + "Total,10000000\n",
}


@pytest.fixture
def read(tmp_path):
    def report(content, name="kernels.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return trace_report(tmp_path / name)

    return report


@pytest.mark.parametrize("name", ["kernels.csv", "output.txt"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_figures(read, form, name):
    report = read(FORMS[form], name)
    before = report["before"]
    assert before["kernels"] == {"count": 3730, "time_us": 10_000}
    assert before["transposes"]["by_kernel"] == {
        "nchwToNhwcKernel": {"count": 2400, "time_us": 1500.25},
        "nhwcToNchwKernel": {"count": 120, "time_us": 499.75},
    }
    assert (before["other_layout"]["count"], before["copies"]) == (10, None)
    assert "missing" not in " ".join(report["trace"]["advice"])


def test_the_report_gives_the_share_and_charges_no_layer(read):
    report = read(table())
    assert report["before"]["transposes"]["by_module"] == {}
    for text in (Report(report).to_markdown(), Report(report).to_html()):
        for fact in (
            "20.0% of kernel time",
            "2,520 transposes",
            "cannot be charged to layers",
            "half precision",
        ):
            assert fact in text


def one_row(time, count="2", title="Total Time (ns)", percent="100"):
    return f"Time (%);{title};Instances;Name\n{percent};{time};{count};nchwToNhwcKernel\n"


@pytest.mark.parametrize(("percent", "time_us"), [("100.0", 1_234_000), ("100,0", 1234)])
def test_the_other_cells_show_which_mark_is_the_decimal_one(read, percent, time_us):
    report = read(one_row("1,234", title="Total Time (ms)", percent=percent))
    assert report["before"]["transposes"]["time_us"] == time_us


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (one_row("1.234"), r"line 2: '1\.234' under Total Time \(ns\) is ambiguous"),
        (one_row("1,234", title="Total Time (ms)"), "is ambiguous"),
        (one_row("1.234", percent="100.0"), "is ambiguous"),
        (one_row("5", count="1,000", percent="100,0"), "under Instances is ambiguous"),
        (one_row("5", count="2.5"), "no whole number"),
        *((one_row(time), "is not a number") for time in ("", "-5", "nan", "1e99", "1.2.3", "####")),
        (table().replace("7500000", "7,500,000"), "line 2 has 7 cells under 5 columns"),
        (table()[:-12], "line 5 ends inside quotes"),
        (table() + "0.1,5000,2\n", "line 6: the row names no kernel"),
        (table() + "25.0,2500000,932,,Mittelwert\n", "add up to 125"),
        (table() + ",10000000,4,,Ergebnis\n", "line 6: 'Ergebnis' .* may be their sum"),
        (table() + "75.0,7500000,1200,,gemm Total\n", "line 6: the row names no kernel"),
        (one_row("5", title="Total Time (\N{MICRO SIGN}s)").encode("cp1252"), "unit in .* is not known"),
        *((one_row("5", title=f"Total Time ({unit})"), "is not known") for unit in ("?s", "min", "ps", "cycles")),
        (one_row("5", title="Total Times"), "needs the columns"),
        (one_row("5.25", title="Total Time"), "cannot be nanoseconds"),
        ("Kernel Statistics (microseconds)\n" + one_row("5", title="Total Time"), "mentions 'microseconds'"),
        (table() + ",,,,gemm\n", "line 6: '' under Total Time"),
        (table() + table(), "line 7 is in a second kernel summary"),
        (table([*HEADER[:3], "Total Time (ms)", "Name"]), "columns .* are ambiguous"),
        (API, "needs the columns .*Num Calls"),
        ("Time (%),Total Time (ns),Instances,Style,Range\n100.0,9,1,PushPop,step\n", "needs the columns"),
        ("epoch,loss\n1,0.5\n", "needs the columns .* 'epoch,loss'"),
        (" Time (%)  Total Time (ns)  Instances  Name\n    100.0        1,234,567          2  gemm\n", "--format csv"),
        ("SKIPPED: run.sqlite does not contain CUDA kernel data.\n", "no CUDA kernels"),
        ("\n", "is empty"),
        (bytes(range(256)), "not an Nsight kernel summary"),
        (gzip.compress(table().encode())[:-20], "cannot be read"),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_bad_tables_get_an_error_that_names_the_cause(read, content, cause):
    with pytest.raises(InputError, match=rf"kernels\.csv.*{cause}"):
        read(content)


@pytest.mark.parametrize(("name", "cause"), [("run.nsys-rep", "nsys stats"), ("run.xlsx", "Save it as CSV")])
def test_binary_files_get_the_way_to_a_csv(read, name, cause):
    with pytest.raises(InputError, match=cause):
        read(b"\x00\x01", name)


def test_a_table_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(nsight, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="larger than"):
        read(table())


@pytest.mark.parametrize("percents", [("50.0", "30.0", "20.0"), ("", "", "")])
def test_a_kernel_that_takes_half_of_the_time_is_no_sum(read, percents):
    rows = "{},5000,1,gemm\n{},3000,1,relu\n{},2000,1,nchwToNhwcKernel\n".format(*percents)
    assert read("Time (%),Total Time (ns),Instances,Name\n" + rows)["before"]["kernels"] == {"count": 3, "time_us": 10}


@pytest.mark.parametrize("filler", ["\n \n,,,\n", "Total Time (ns),Instances,Name\n", "{sum},1,Total\n"])
def test_the_work_is_linear_in_the_rows(tmp_path, filler):
    def lines_run(rows):
        text = "".join(f"1000,1,k{row}\n" + filler.format(sum=1000 * (row + 1)) for row in range(rows))
        (tmp_path / "k.csv").write_text("Total Time (ns),Instances,Name\n" + text)
        events, previous = itertools.count(), sys.gettrace()

        def count(*_):
            next(events)
            return count

        sys.settrace(count)
        try:
            assert len(nsight.read_summary(tmp_path / "k.csv")) == rows
        finally:
            sys.settrace(previous)
        return next(events)

    assert lines_run(400) < 4.5 * lines_run(100)


def test_a_table_without_rows_is_not_measured(read):
    report = read(",".join(HEADER))
    assert not report["before"]["measured"] and "nsys profile" in report["trace"]["advice"][1]


def test_missing_rows_are_pointed_out(read):
    assert "add up to only 90.0" in read("\n".join(table().splitlines()[:3]))["trace"]["advice"][-1]


def test_a_folder_adds_up_summaries_only_where_it_has_no_trace(recording, tmp_path):
    for name, text in {"rank0.csv": table(), "rank1.csv": table(), "api.csv": API}.items():
        (tmp_path / name).write_text(text)
    assert trace_report(tmp_path)["before"]["transposes"]["count"] == 2 * 2520
    recording.convolution().save()
    assert trace_report(tmp_path)["before"]["transposes"]["count"] == 1
