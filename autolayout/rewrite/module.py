"""The optimized model: an instance of the user's own class that is also a GraphModule."""

from __future__ import annotations

import copy
import dataclasses
import types
import warnings
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import fx, nn

from autolayout.copies.twin import share_weights
from autolayout.core.modules import (
    ATTACHMENT,
    BASE_CLASS,
    base_class,
    is_generated,
    is_parametrized,
    own_call,
    plain_class,
)
from autolayout.errors import FallbackWarning, InputError
from autolayout.report import Report
from autolayout.rewrite.dispatch import Dispatcher, FallbackLog, attach, dispatcher_of, dispatchers_of
from autolayout.rewrite.graph_module import Graphed
from autolayout.rewrite.storage import Stored
from autolayout.rewrite.variant import Runner, Variant

M = TypeVar("M", bound=nn.Module)


@dataclass
class Attachment:
    """What an optimized model carries besides its graphs."""

    log: FallbackLog
    report: Report | None = None


def attachment_of(model: object) -> Attachment | None:
    """Return an optimized model's attachment, or None for any other object."""
    return getattr(model, "__dict__", {}).get(ATTACHMENT)


def runners(model: nn.Module) -> Iterator[Runner]:
    """Yield the runners of a model and of all its submodules."""
    for module in model.modules():
        for dispatcher in dispatchers_of(module):
            yield from dispatcher.runners


def _own_dispatchers(model: nn.Module) -> list[Dispatcher]:
    """Return the dispatchers of a model's own plans, without those of a submodule that was optimized by itself."""
    attachment = attachment_of(model)
    if attachment is None:
        return []
    return [found for module in model.modules() for found in dispatchers_of(module) if found.log is attachment.log]


def _own_variants(model: nn.Module) -> list[Variant]:
    return [variant for dispatcher in _own_dispatchers(model) for variant in dispatcher.variants]


def _warn_of_edits(model: Any) -> None:
    if any(runner.edited for dispatcher in dispatchers_of(model) for runner in dispatcher.runners):
        message = "a copy or a pickle of an optimized model does not keep the edits that were made to its graph"
        warnings.warn(message, FallbackWarning, stacklevel=3)


class _Optimized:
    """Comes before the user's class. Replaces GraphModule's construction and copying, which drop the user's state."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Such as slicing a Sequential: what is built anew is an ordinary model.
        return getattr(cls, BASE_CLASS)(*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """Do not call the user's, through which libraries register every subclass and wrap its methods again."""

    def train(self: Any, mode: bool = True) -> Any:
        if mode:
            for runner in runners(self):
                runner.drop_weights()
        return super().train(mode)  # type: ignore[misc]

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        for runner in runners(self):
            runner.drop_weights()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]

    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        frozen = [runner.cache for runner in runners(self) if runner.cache is not None and runner.cache.frozen]
        for cache in frozen:
            cache.clear()
        result = super().load_state_dict(*args, **kwargs)  # type: ignore[misc]
        for cache in frozen:
            if cache.is_captured:  # a replay may come next, and that does not call the cache
                cache()
        return result

    def _replicate_for_data_parallel(self: Any) -> Any:
        # GraphModule's version makes a shallow copy, whose tables DataParallel would then empty.
        plain: Any = object.__new__(plain_class(self, independent=False))
        vars(plain).update(vars(self))
        del vars(plain)[ATTACHMENT]
        return type(plain)._replicate_for_data_parallel(plain)

    def __prepare_scriptable__(self: Any) -> Any:
        plain = unwrap(self)
        return plain.__prepare_scriptable__() if hasattr(plain, "__prepare_scriptable__") else plain

    def __reduce_ex__(self: Any, protocol: Any) -> tuple:
        _warn_of_edits(self)
        return blank, (base_class(self),), self.__getstate__()

    def __reduce__(self) -> tuple:
        return self.__reduce_ex__(2)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        _warn_of_edits(self)
        twin = memo[id(self)] = blank(plain_class(self, independent=False))
        # A parametrized module refuses to be pickled, yet may be copied.
        state = vars(self) if any(map(is_parametrized, type(self).__mro__)) else self.__getstate__()
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    def __copy__(self: Any) -> Any:
        _warn_of_edits(self)
        twin = blank(plain_class(self, independent=False))
        vars(twin).update(vars(self))
        for dispatcher in dispatchers_of(self):
            Dispatcher(twin, dispatcher.variants, dispatcher.log)
        return twin


class _OptimizedGraphModule(_Optimized):
    """For a model that already was a GraphModule. Its ``graph`` stays its own: the source that was optimized."""

    def recompile(self: Any) -> Any:
        """Run ``graph`` from now on. If it was edited, the plan for ``forward`` no longer applies, and is dropped."""
        kind, before = type(self), self.code
        forward, call = kind.forward, kind.__call__
        code = super().recompile()  # type: ignore[misc]
        dispatcher = dispatcher_of(self)
        if self.code == before:
            kind.forward, kind.__call__ = forward, call  # the guards know these functions
        elif dispatcher is not None:
            dispatcher.remove()
            message = "the model's graph was edited, so it now runs without its plan; optimize it again"
            warnings.warn(message, FallbackWarning, stacklevel=2)
        return code

    # GraphModule has its own ways to copy and to store a graph and the class that is generated from it.
    def __reduce_ex__(self: Any, protocol: Any) -> tuple:
        return restore, (unwrap(self), type(self).__name__, Stored(_own_variants(self)), attachment_of(self))

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        plain, attachment = copy.deepcopy((unwrap(self), attachment_of(self)), memo)
        return restore(plain, type(self).__name__, Stored(_own_variants(self)), attachment)


_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _new_class(base: type, bases: tuple[type, ...], **members: Any) -> type:
    # transformers keys hidden-state recording and save_pretrained on these names.
    members.update(__module__=base.__module__, __qualname__=base.__qualname__, __doc__=base.__doc__)
    return types.new_class(base.__name__, bases, {}, lambda namespace: namespace.update(members, **{BASE_CLASS: base}))


def _optimized_class(base: Any) -> type:
    if is_generated(base):  # a class for each instance, which recompiling the original does not reach
        kind = _new_class(base, (_OptimizedGraphModule, base), forward=base.forward)
        own_call(kind, base)
        return kind
    if (known := _classes.get(base)) is not None:
        return known
    if base is nn.Module:
        bases: tuple[type, ...] = (_Optimized, Graphed)
    elif issubclass(base, fx.GraphModule):
        bases = (_Optimized, base)
    else:
        bases = (_Optimized, base, Graphed)
    return _classes.setdefault(base, _new_class(base, bases))


def blank(base: type) -> Any:
    """Return an empty optimized instance of a model class. Pickles name this function."""
    return object.__new__(_optimized_class(base))


def restore(model: nn.Module, name: str, stored: Stored, attachment: Any) -> Any:
    """Make a freshly loaded or copied GraphModule an optimized one again. Pickles name this function."""
    if is_generated(type(model)):
        type(model).__name__ = name  # which torch does not keep, and the guards compare
    return _adopt(model, stored.variants, attachment)


def _adopt(model: nn.Module, variants: Sequence[Variant], attachment: Any, base: type | None = None) -> Any:
    object.__setattr__(model, "__class__", _optimized_class(base or plain_class(model, independent=False)))
    vars(model)[ATTACHMENT] = attachment
    attach(model, variants, attachment.log)
    return model


def install(model: nn.Module, variants: Sequence[Variant], methods: Collection[str] = ("forward",)) -> Any:
    """Return a stand-in for a model, over the same weights, that runs the variants.

    Args:
        model: The model, which is left as it is.
        variants: The planned graphs.
        methods: The model's methods that they were planned for. If the model is already optimized, the stand-in keeps
            the plans of its other methods.
    """
    planned_for = frozenset(methods)
    new = [v if v.planned_for == planned_for else dataclasses.replace(v, planned_for=planned_for) for v in variants]
    kept = [variant for variant in _own_variants(model) if not variant.planned_for <= planned_for]
    base = plain_class(model, independent=False)
    return _adopt(share_weights(model), new + kept, Attachment(FallbackLog()), base)


def transplant(fast: nn.Module, model: nn.Module) -> None:
    """Make the model that ``fast`` stands in for an optimized one itself. If that fails, the model is as it was.

    Every reference to the model or to a submodule, and every hook's handle, stays good.
    """
    kind, replaced = type(model), _own_dispatchers(model)
    states = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        for dispatcher in replaced:
            dispatcher.remove()
        _adopt(model, _own_variants(fast), attachment_of(fast))
    except BaseException:
        object.__setattr__(model, "__class__", kind)
        for state, before in states:
            state.clear()
            state.update(before)
        raise
    for dispatcher in replaced:
        for runner in dispatcher.runners:
            runner.drop_weights()


def unwrap(model: M) -> M:
    """Return an optimized model as an instance of its own class again, over the same weights.

    The result runs the model's own code, and its pickle loads without autolayout. The optimized model stays as it is.

    Args:
        model: What ``optimize`` returned, or a module with a submodule that was optimized in place.

    Raises:
        InputError: For anything else.
    """
    if not isinstance(model, nn.Module) or not any(map(attachment_of, model.modules())):
        raise InputError(f"this {type(model).__name__} did not come from autolayout.optimize; pass what that returned")
    return share_weights(model)  # type: ignore[return-value]
