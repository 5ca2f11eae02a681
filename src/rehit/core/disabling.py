"""`REHIT_DISABLE`, the switch that turns the library's caches off."""

import os

_DISABLE_AS_STORED = os.environ.encodekey("REHIT_DISABLE")


def is_disabled() -> bool:
    """Whether REHIT_DISABLE is set. If so, every library cache calls straight through."""
    # Asking `os.environ` for a missing name would take a tenth of a hit's time.
    if _DISABLE_AS_STORED not in getattr(os.environ, "_data", (_DISABLE_AS_STORED,)):
        return False
    return os.environ.get("REHIT_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")
