"""numba's decorator with its types kept, and the array types that kernels exchange."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Records = NDArray[Any]
Record = Any

_F = TypeVar("_F", bound=Callable[..., Any])


def kernel(function: _F) -> _F:
    """Compile on first use, and keep the result on disk for the next start.

    numba notices edits to a kernel's own file only. After editing a kernel that other files
    call, run `make clean`.
    """
    compiled = numba.njit(error_model="numpy")(function)
    with suppress(RuntimeError):  # Nowhere is writable, so each start compiles anew.
        compiled.enable_caching()
    return cast(_F, compiled)
