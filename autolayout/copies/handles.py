"""Let the handle of a hook remove it from a module's copy as well."""

from __future__ import annotations

import gc
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch.utils.hooks import RemovableHandle


class _CopiedTables:
    """Stands among a handle's weak references to further hook tables, for those of a copy.

    A real weak reference would make the handle unpicklable once the copy is gone, and until then drag the copy along.
    """

    def __init__(self, tables: list[Any]) -> None:
        self.references = [weakref.ref(table) for table in tables]

    def __call__(self) -> _CopiedTables:
        return self

    def tables(self) -> list[Any]:
        return [table for table in (reference() for reference in self.references) if table is not None]

    def __contains__(self, number: int) -> bool:
        return any(number in table for table in self.tables())

    def __delitem__(self, number: int) -> None:
        for table in self.tables():
            table.pop(number, None)

    def __reduce__(self) -> tuple:
        return OrderedDict, ()


def _tables_of(handle: RemovableHandle) -> list[Any]:
    tables: list[Any] = []
    for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref):
        tables += reference.tables() if isinstance(reference, _CopiedTables) else [reference()]
    return tables


def extend_handles(tables: list[Any], copies: Mapping[int, Any]) -> None:
    """Make each live handle of a hook in ``tables`` act on the table's copy too.

    Args:
        tables: The hook tables of the original modules.
        copies: The copy of each table, by its id.
    """
    # Only handles refer weakly to a table, and nothing refers back to a handle, so the heap has to be searched.
    wanted = {id(table) for table in tables if table and weakref.getweakrefcount(table)}
    if not wanted:
        return
    for handle in gc.get_objects():
        if type(handle) is RemovableHandle and "extra_dict_ref" in vars(handle):
            found = [copies[id(table)] for table in _tables_of(handle) if id(table) in wanted]
            if found:
                alive = [r for r in handle.extra_dict_ref if not isinstance(r, _CopiedTables) or r.tables()]
                handle.extra_dict_ref = (*alive, _CopiedTables(found))
