"""Which versions of one model may be served, going by the versions that its replies have named."""

import re
from itertools import groupby

from msgspec import Struct

CONFIRMING_ANSWERS = 8  # in a row, before a new version hides the old one's entries
_RECENT_ANSWERS = 32
_ROTATION_STINTS = 3  # a version that keeps coming back is one of a router's several
_MAX_HIDDEN = 64


class VersionHistory(Struct):
    """Hides versions and deletes nothing, so an entry is served again if its version comes back."""

    model: str
    established: str = ""
    former: str = ""  # the version that was established before, and is again as soon as it answers
    changed_at: float = 0.0
    recent: list[str] = []
    hidden: list[str] = []
    is_routed: bool = False

    def is_served(self, version: str) -> bool:
        if version == self.established:
            return True
        if version in self.hidden:
            return False
        self._adopt(version)
        return self.is_routed or not self._is_fallback(version, self.established)

    def note_answer(self, version: str, began_at: float) -> None:
        if version == self.former and began_at < self.changed_at:  # a slow call from before the change
            return
        self._adopt(version)
        self.recent = [*self.recent[1 - _RECENT_ANSWERS :], version]
        stints = [(name, len(list(run))) for name, run in groupby(self.recent)]
        names = [name for name, _ in stints]
        self.is_routed = any(
            names.count(name) >= _ROTATION_STINTS for name in names if name != self.established
        )
        if self.is_routed:
            self.hidden = [name for name in self.hidden if name not in names]
            return
        to_hide = []
        if version != self.established and (version == self.former or stints[-1][1] >= CONFIRMING_ANSWERS):
            self.former, self.established, self.changed_at = self.established, version, began_at
            to_hide = [self.former]
        if version == self.established:
            to_hide += names  # whatever else answered lately was standing in for it
        hidden = [name for name in dict.fromkeys(self.hidden + to_hide) if name != version]
        if self._is_fallback(version, self.established):
            hidden.append(version)
        self.hidden = hidden[-_MAX_HIDDEN:]

    def _adopt(self, version: str) -> None:
        """The first version seen is taken as established, unless it turns out to have been a fallback."""
        if not self.established or (not self.former and self._is_fallback(self.established, version)):
            self.established = version

    def _is_fallback(self, version: str, usual: str) -> bool:
        """Whether `usual` is a release of the model that was asked for, and `version` is another model."""
        return version != usual and self._is_release(usual) and not self._is_release(version)

    def _is_release(self, version: str) -> bool:
        family = self.model.rpartition("/")[2].lower().removesuffix("-latest")
        name = version.rpartition("/")[2].lower()
        return (
            name.startswith(family)
            and re.fullmatch(r"([-_@:.]v?\d+|[-:]latest)*", name[len(family) :]) is not None
        )
