"""The kinds of NumPy array that the code passes around."""

from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

# The decoding workers import this module, and start faster without pydantic.
lazy from pydantic_core import core_schema


class _StoredAsList:
    """Tells pydantic to read and write an array of integers as a JSON list."""

    def __get_pydantic_core_schema__(self, *_: Any) -> Any:
        return core_schema.no_info_after_validator_function(
            partial(np.array, dtype=np.int64),
            core_schema.list_schema(core_schema.int_schema(ge=-(2**63), lt=2**63)),
            serialization=core_schema.plain_serializer_function_ser_schema(np.ndarray.tolist),
        )


Ints = Annotated[NDArray[np.int64], _StoredAsList()]
Mask = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Logits = NDArray[np.floating[Any]]
"""[clip, class], with the fields side by side. The row of an action that has no clip is NaN."""
