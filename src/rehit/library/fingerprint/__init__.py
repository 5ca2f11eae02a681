"""Hashes of values and functions that are the same in every process, or an error that says why not."""

from rehit.library.fingerprint.functions import FunctionFingerprint, ValueHasher, value_digest
from rehit.library.fingerprint.values import UnstableValueError

__all__ = ["FunctionFingerprint", "UnstableValueError", "ValueHasher", "value_digest"]
