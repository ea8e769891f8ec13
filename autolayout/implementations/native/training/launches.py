"""Several calls of kernels, packed for csrc/training/launches.c."""

from __future__ import annotations

import array
from collections.abc import Sequence

from autolayout.implementations.native import abi, library, recorder
from autolayout.implementations.native.planner.executable import shared_arenas
from autolayout.implementations.native.recorder import Launch


class Launches:
    """Runs some launches in order, given the address of each of their bases."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches, self._code, self._arenas = launches, array.array("Q"), shared_arenas()
        self._floats = max(launch.arena for launch in launches)
        for launch in launches:
            header = abi.LaunchHeader(library.function_address(launch.kernel), len(launch.pointers), len(launch.words))
            self._code.frombytes(b"".join(map(bytes, [header, *(abi.Pointer(*each) for each in launch.pointers)])))
            self._code += launch.words

    def __call__(self, addresses: Sequence[int]) -> None:
        if (notes := recorder.active()) is not None:
            notes.note_launches(self._launches, addresses)
        arena, code = self._arenas.take(self._floats), self._code[:]  # a copy, since the C writes the addresses in
        bases, (start, words) = array.array("Q", [arena.data_ptr(), *addresses]), code.buffer_info()
        library.call_unrecorded("al_launch_all", abi.Launches(start, start + 8 * words, bases.buffer_info()[0] + 8))
        self._arenas.give_back(arena)
