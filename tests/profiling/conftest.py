"""Small Chrome traces, written in the shape that torch.profiler gives them."""

import json

import pytest

from autolayout.profiling.traces import trace_report


class Recording:
    """Builds one trace. Threads belong to process 1; kernels run long after their launch."""

    TRANSPOSE = "void cudnn::ops::nchwToNhwcKernel<float, float, float, false, true>(cudnn::ops::params_t<float>)"

    def __init__(self, folder):
        self.folder = folder
        self.events = []
        self.header = {"schemaVersion": 1}
        self._correlation = 0

    def span(self, category, name, ts, dur, tid=1, args=None):
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": tid, "ts": ts, "dur": dur, "args": args or {}}
        )

    def op(self, name, ts, dur, tid=1, args=None):
        self.span("cpu_op", name, ts, dur, tid, args)

    def module(self, name, ts, dur, tid=1):
        self.span("python_function", f"nn.Module: {name}", ts, dur, tid)

    def kernel(self, at, dur=5, name=TRANSPOSE, tid=1, launch="cuda_runtime", args=None):
        self._correlation += 1
        link = {"correlation": self._correlation}
        if launch:
            self.span(launch, "cudaLaunchKernel", at, 2, tid, link)
        self.span("kernel", name, 10_000 + at, dur, 7, {**link, "device": 0, **(args or {})})
        self.events[-1]["pid"] = 0

    def convolution(self):
        """One forward convolution: a transpose of 5 µs and the convolution itself, of 15."""
        self.op("aten::cudnn_convolution", 100, 50)
        self.kernel(110)
        self.kernel(120, 15, "sm80_xmma_fprop_implicit_gemm_tf32f32_nhwckrsc_nhwc")
        return self

    def text(self, **options):
        return json.dumps({**self.header, "traceEvents": self.events}, **options)

    def save(self, name="trace.json"):
        path = self.folder / name
        path.write_text(self.text())
        return path

    def report(self):
        return trace_report(self.save())

    def before(self):
        return self.report()["before"]

    def counts(self, column):
        return {name: stat["count"] for name, stat in self.before()["transposes"][column].items()}

    def advice(self):
        return " ".join(self.report()["trace"]["advice"])


@pytest.fixture
def new_recording(tmp_path):
    return lambda: Recording(tmp_path)


@pytest.fixture
def recording(new_recording):
    return new_recording()
