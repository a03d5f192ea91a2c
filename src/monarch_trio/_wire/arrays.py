"""How NumPy arrays travel. Imported only when a message holds one."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .buffers import LARGE, Data, Reduction, defer


def reduce_array(array: NDArray[Any]) -> Reduction:
    if array.dtype.hasobject:
        return array.__reduce__()  # type: ignore[return-value]
    order: Literal["C", "F"] = "F" if array.flags.fnc else "C"
    dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
    if array.nbytes < LARGE:
        return _rebuild, (array.tobytes(order), dtype, array.shape, order)
    # Viewed as bytes, since the buffer protocol has no format for datetimes.
    data = defer(array.nbytes, lambda: array.ravel(order).view(np.uint8).data)
    return _rebuild, (data, dtype, array.shape, order)


def _rebuild(
    data: Data, dtype: Any, shape: tuple[int, ...], order: Literal["C", "F"]
) -> NDArray[Any]:
    array: NDArray[Any] = np.ndarray(shape, dtype, np.frombuffer(data, np.uint8), order=order)
    return array if isinstance(data, memoryview) else array.copy(order)
