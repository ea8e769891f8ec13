"""The one lock that an optimized model takes, on the rare calls that rebuild something."""

from __future__ import annotations

import os
import threading

REBUILDING = threading.RLock()

# A fork waits for the lock, so the child inherits neither a held lock nor a half-built cache.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=REBUILDING.acquire, after_in_parent=REBUILDING.release, after_in_child=REBUILDING.release
    )
