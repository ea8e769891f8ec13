"""torch still has each private name that autolayout uses, and no other module reaches for one."""

import ast
import importlib
import re
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autolayout
from autolayout import private

# Each has a slower stand-in in the torch releases before this one.
SINCE = {"Tensor.const_data_ptr": "2.14"}


def test_every_probe_finds_its_name():
    assert autolayout.registered() and private.onednn_supports(torch.bfloat16) in (True, False)  # these probe too
    missing = {path for path, found in private.PROBES.items() if found is None}
    if not torch.backends.mkldnn.is_available():
        missing = {path for path in missing if "mkldnn" not in path}
    assert len(private.PROBES) > 25
    assert {path for path in missing if torch.__version__ >= SINCE.get(path, "0")} == set()


def test_modules_have_the_attributes():
    module = nn.Linear(2, 2)
    for name in (*private.MODULE_HOOKS, *private.MODULE_TABLES, private.CALL, private.COMPILED_CALL, private.REPLICATE):
        assert hasattr(module, name), name
    assert private.WRAPPED_CALL in vars(type(torch.fx.symbolic_trace(module)))
    assert private.default_arguments(torch.ops.aten.native_dropout.default).keys() == {"input", "p", "train"}


def test_the_python_modules_and_functions_that_capture_knows_by_name_exist():
    for name in (
        private.OPERATOR_MODULE,
        private.DISABLE_MODULE,
        private.MUTATION_GUARD_MODULE,
        *private.PYTREE_MODULES,
    ):
        assert importlib.import_module(name).__name__ == name
    inner = [getattr(value, "co_name", None) for value in getattr(nn.Module, private.CALL).__code__.co_consts]
    assert set(private.MODULE_MACHINERY) <= {*vars(nn.Module), *inner}


def test_a_checkpoint_is_found_in_the_closures_of_its_hooks():
    variables = []

    def function(x):
        hook = private.pack_hook()
        variables.append(getattr(hook, "__wrapped__", hook).__code__.co_freevars)
        return x.sin()

    checkpoint(function, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()
    assert private.CHECKPOINT_IN_FORWARD in variables[0] and private.CHECKPOINT_IN_RECOMPUTATION in variables[1]


def test_no_other_module_names_a_private_part_of_torch():
    for path in Path(autolayout.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if (
                not path.match("autolayout/private.py")
                and not path.match("compiled/dynamo.py")
                and isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom))
            ):
                text = ast.unparse(node).replace(" import ", ".")
                assert not re.match(r"(from |import )?torch(\.\w+)*\._[A-Za-z]", text), f"{path.name}: {text}"
