"""All that rehit uses of numba's internals. If one moves, the import or the first compilation fails."""

from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.imputils import RefType, iternext_impl

__all__ = ["NO_REFERENCE_COUNTS", "RefType", "cgutils", "get_host_cpu_features", "iternext_impl"]

NO_REFERENCE_COUNTS = {"_nrt": False}  # an option of `njit`
