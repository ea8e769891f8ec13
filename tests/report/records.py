"""Hand-built format-1 records, so that the renderers and the gate are tested without running a model."""


def stat(count, time_us):
    return {"count": count, "time_us": time_us}


def source(line, code):
    return {"file": "net.py", "line": line, "code": code}


def ratio(median, spread=0.05):
    return {"median": median, "low": median - spread, "high": median + spread}


def profile(by_module, kernel_us=10_000.0):
    total = stat(sum(by_module.values()), 100.0 * sum(by_module.values()))
    return {
        "measured": True,
        "kernels": stat(40, kernel_us),
        "transposes": {
            **total,
            "by_kernel": {"nchwToNhwcKernel": total},
            "by_op": {"aten::cudnn_convolution": total},
            "by_phase": {"forward": total},
            "by_shape": {"[2, 8, 16, 16]": total},
            "by_module": {name: stat(count, 100.0 * count) for name, count in by_module.items()},
        },
        "copies": {**stat(1, 50.0), "by_module": {"head": stat(1, 50.0)}},
        "other_layout": {**stat(2, 30.0), "by_kernel": {"nhwcAddPaddingKernel": stat(2, 30.0)}},
    }


def unmeasured():
    return {
        "measured": False,
        "reason": "the profiler gave no kernels",
        "kernels": None,
        "transposes": None,
        "copies": None,
        "other_layout": None,
    }


def barrier(module="head", line=12, code="x = x.view(n, -1)"):
    return {
        "module": module,
        "op": "view",
        "source": source(line, code),
        "reason": "`view` reads strides",
        "suggestion": "replace `view` with `reshape`",
    }


def layer(index, module, mode="inference", region=0):
    cost = 100.0 + (index * 7919) % 1000
    return {
        "id": f"{mode}:{index}",
        "mode": mode,
        "graph": "root",
        "module": module,
        "ops": ["conv2d", "batch_norm", "relu"],
        "source": source(20 + index, "x = self.conv(x)"),
        "shape": [2, 8, 16, 16],
        "inputs": [
            f"{mode}:{earlier}"
            for earlier in ([index - 1, index - 3] if index % 4 == 3 else [index - 1])
            if earlier >= 0
        ],
        "layout": "original" if region is None else "channels_last",
        "implementation": "onednn_packed",
        "tuning": "",
        "reconvert": False,
        "region": region,
        "time_us": cost,
        "transposes": stat(3, 300.0),
        "cost_us": {"original": cost, "channels_last": None if region is None else cost / 2},
        "candidates": [
            {"implementation": "torch", "layout": "original", "time_us": cost, "unavailable": None},
            {"implementation": "torch", "layout": "channels_last", "time_us": cost * 0.8, "unavailable": None},
            {"implementation": "onednn_packed", "layout": "channels_last", "time_us": cost / 2, "unavailable": None},
            {
                "implementation": "matmul",
                "layout": "channels_last",
                "time_us": None,
                "unavailable": "the kernel is not 1x1",
            },
        ],
        "reason": f"channels_last saves {cost / 2:.0f} µs and removes 3 transposes from the original's profile",
    }


def optimized(modules=("stem", "body.0", "body.1", "head"), modes=("inference",)):
    """All but the last module form one region, which ends at a view."""
    speedup = {
        "vs_original": ratio(1.5),
        "vs_one_liner": ratio(1.2),
        "one_liner_error": None,
        "rounds": 12,
        "times_us": {"original": 9000.0, "one_liner": 7200.0, "autolayout": 6000.0},
    }
    last = len(modules) - 1
    conversion = {**barrier(modules[last]), "to": "original", "shape": [2, 8, 16, 16]}
    return {
        "format": 1,
        "kind": "optimize",
        "command": "autolayout profile net.py:Net",
        "mode": modes[0],
        "model": {
            "name": "Net",
            "parameters": 1234,
            "inputs": ["float32[2,3,16,16]"],
            "convolutions": 4,
            "convolutions_in_graph": 4,
        },
        "environment": {
            "device": "cpu",
            "device_name": "Test CPU",
            "torch": "2.14.1",
            "autolayout": "0.1.0",
            "python": "3.12.1",
            "libraries": {"onednn": "3.9"},
            "threads": 2,
            "dtype": "float32",
            "autocast": None,
            "cudnn": {"benchmark": False, "deterministic": False, "allow_tf32": True},
        },
        "before": profile(dict.fromkeys(modules, 3)),
        "after": profile({modules[last]: 3}, 6000.0),
        "speedup": speedup,
        "trace": None,
        "structure": {
            "barriers": [barrier(modules[last])],
            "untraced": [
                {
                    "module": "decode",
                    "type": "Decode",
                    "source": source(40, "if x.sum() > 0:"),
                    "reason": "branches on data",
                    "suggestion": "use `torch.where`",
                    "time_us": 900.0,
                }
            ],
            "conversions": [conversion],
        },
        "steps": [
            {
                "name": name,
                "type": "Conv2d",
                "inputs": ["float32[2,8,16,16]"],
                "outputs": ["float32[2,8,16,16]"],
                "parameters": 1000 + index,
                "layout": "channels_last",
                "time_us": None if index == last else 120.0,
            }
            for index, name in enumerate(modules)
        ],
        "plan": {
            "strategy": "measured",
            "fingerprint": "abc",
            "applied": True,
            "reason": "the plan won the race",
            "seconds": 3.2,
            "cached_weight_bytes": 2_500_000,
            "modes": {mode: {"applied": True, "reason": "the plan won the race", "speedup": speedup} for mode in modes},
            "layers": [
                layer(index, name, mode, None if index == last else 0)
                for mode in modes
                for index, name in enumerate(modules)
            ],
            "regions": [
                {
                    "id": 0,
                    "mode": mode,
                    "layers": [f"{mode}:{index}" for index in range(last)],
                    "transposes_removed": stat(9, 900.0),
                    "reason": "removes 9 transposes",
                }
                for mode in modes
            ],
            "conversions": [
                {
                    **conversion,
                    "mode": mode,
                    "producer": f"{mode}:{last - 1}",
                    "consumer": f"{mode}:{last}",
                    "time_us": 42.0,
                }
                for mode in modes
            ],
            "implementations": [
                {"name": "onednn_packed", "mode": mode, "layers": last, "reason": "fastest"} for mode in modes
            ],
            "code": [
                {
                    "graph": "root",
                    "mode": mode,
                    "module": "",
                    "code": "def forward(self, x):\n"
                    + "".join(f"    x_{i + 1} = self.{name}(x_{i});  x_{i} = None\n" for i, name in enumerate(modules)),
                }
                for mode in modes
            ],
        },
    }


def with_calls():
    """A plan for a recording: `forward`, which is slower at a second size, and `decode`, which ran out of memory."""
    data, other = optimized(), optimized(("decoder.up", "decoder.out"))["plan"]
    plan = data["plan"]
    other["layers"][0]["candidates"][3]["unavailable"] = "it ran out of memory"
    slower = {"vs_original": ratio(0.8), "vs_one_liner": ratio(0.7)}
    plan["modes"]["inference"].update(
        second_size={"inputs": ["float32[1,3,24,24]"], "reason": "Verified against the original.", "speedup": slower},
        sample_size_only=True,
        unchecked=["gradients"],
    )
    call = {"mode": "inference", "autocast": None, "convolutions": 4, "convolutions_in_graph": 4, "untraced": []}
    plan["calls"] = [
        {**call, **plan["modes"]["inference"], "method": "forward", "inputs": data["model"]["inputs"], "count": 50},
        {
            **call,
            "method": "decode",
            "inputs": ["float32[1,4,8,8]"],
            "count": 1,
            "convolutions_in_graph": 3,
            "untraced": ["decoder.attention"],
            "applied": True,
            "reason": "its own plan won",
            "speedup": {"vs_original": ratio(3.25)},
            "second_size": {"inputs": [], "reason": "The model accepts no other size.", "speedup": None},
            "details": {part: other[part] for part in ("layers", "regions", "conversions", "implementations", "code")},
        },
    ]
    plan["unavailable"] = [{"name": name, "reason": "the library was not built"} for name in ("native_a", "native_b")]
    return data


def trained():
    """A plan for a model in train mode, whose inference is a call of its own."""
    data = optimized(modes=("training", "inference"))
    call = {"inputs": data["model"]["inputs"], "applied": True}
    inference = {**call, "mode": "inference", "structure": optimized()["structure"]}
    data["plan"]["calls"] = [{**call, "mode": "training"}, inference]
    return data


def traced():
    files = [
        {
            "name": f"rank{rank}.json",
            "rank": rank,
            "device_name": "A100",
            "kernels": stat(20, 5000.0),
            "transposes": stat(10, 1000.0),
        }
        for rank in (0, 1)
    ]
    return {
        "format": 1,
        "kind": "trace",
        "command": None,
        "model": {"name": "run"},
        "mode": None,
        "environment": {"device": None, "device_name": "A100", "libraries": None, "cudnn": None},
        "before": profile({"stem": 12, "head": 8}),
        "after": None,
        "speedup": None,
        "plan": None,
        "structure": None,
        "steps": [],
        "trace": {"files": files, "advice": ["Switch the model to `channels_last`."]},
    }


def program(optimized=900, **changes):
    """The record that `autolayout run` hands over: a model that mostly ran fast, and one that was called too little."""
    fast = {"method": "forward", "description": "x: 4x3x160x160 float32, eval mode", "calls": 400, "seconds": 30.1}
    fast.update(optimized_calls=380, speedup=2.9, planning_seconds=9.1, reason=None)
    slow = {"method": "decode", "description": "z: 1x4x8x8 float32", "calls": 5, "optimized_calls": 0, "seconds": 7.0}
    slow.update(speedup=None, planning_seconds=0, reason="it ran too briefly to be worth planning")
    untraced = {"module": "layer1.0", "reason": "it branches on data", "source": "net.py:12"}
    net = {"name": "ResNet", "convolution_calls": {"optimized": optimized, "total": 950}, "untraced": [untraced]}
    coder = {"name": "Coder", "convolution_calls": {"optimized": 0, "total": 50}, "untraced": []}
    return {
        "format": 1,
        "kind": "program",
        "environment": {"device": "cpu", "device_name": "Test CPU", "torch": "2.14.1", "threads": 2},
        "program": {
            "command": ["train.py", "--epochs", "3"],
            "exit_code": 0,
            "seconds": 81.2,
            "planning_seconds": 9.1,
            "saved_seconds": 40.3,
            "convolution_calls": {"optimized": optimized, "total": 1000},
            "models": [{**net, "kinds": [fast]}, {**coder, "kinds": [slow]}],
            **changes,
        },
    }


def renamed(value, name):
    """The record with `name` in every free-text field and as a key of every breakdown."""
    fixed = {"kind", "mode", "id", "producer", "consumer"}
    if isinstance(value, dict):
        return {
            key: item
            if key in fixed
            else {name: next(iter(item.values()))}
            if key.startswith("by_")
            else renamed(item, name)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [renamed(item, name) for item in value]
    return name if isinstance(value, str) else value
