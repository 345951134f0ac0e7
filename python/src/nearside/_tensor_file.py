"""The safetensors format: the length of a header, that header in JSON, and the tensors' bytes without gaps."""

import json
from typing import Any, NamedTuple

from nearside._folder import name_fault

# The safetensors library's own limit.
_MAX_HEADER_BYTES = 100_000_000
# PyTorch's name, and the bits of one element.
DTYPES = {
    "BOOL": ("bool", 8),
    "U8": ("uint8", 8),
    "I8": ("int8", 8),
    "U16": ("uint16", 16),
    "I16": ("int16", 16),
    "U32": ("uint32", 32),
    "I32": ("int32", 32),
    "U64": ("uint64", 64),
    "I64": ("int64", 64),
    "F4": ("float4_e2m1fn_x2", 4),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F16": ("float16", 16),
    "BF16": ("bfloat16", 16),
    "F32": ("float32", 32),
    "F64": ("float64", 64),
    "C64": ("complex64", 64),
}


class Entry(NamedTuple):
    start: int
    end: int
    """Both count from the start of the file."""
    name: str
    dtype: str
    shape: list[int]


def entries(file: memoryview) -> list[Entry]:
    """In the order of their bytes. Raises `ValueError` unless they fill the file exactly."""
    base = 8 + int.from_bytes(file[:8], "little")
    if base > min(len(file), 8 + _MAX_HEADER_BYTES):
        raise ValueError("its header is longer than the file, or than 100 MB")
    header = _json_object(bytes(file[8:base]))
    header.pop("__metadata__", None)
    found = sorted(_entry(name, fields, base) for name, fields in header.items())
    if [base, *(entry.end for entry in found)] != [*(entry.start for entry in found), len(file)]:
        raise ValueError("its tensors overlap, leave a gap, or do not end with the file")
    return found


def _entry(name: str, fields: Any, base: int) -> Entry:
    match fields:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [start, end]}:
            if not all(type(number) is int and 0 <= number < 1 << 63 for number in (start, end, *shape)):
                raise ValueError(f"the tensor {name!r} has a shape or an offset that is not a count")
        case _:
            raise ValueError(f"the tensor {name!r} lacks its dtype, shape or data_offsets")
    if kind not in DTYPES:
        raise ValueError(f"the tensor {name!r} has the unknown dtype {kind!r}")
    dtype, bits = DTYPES[kind]
    for length in shape:
        # PyTorch works out the strides of an empty tensor too.
        if (bits := bits * max(length, 1)) >= 1 << 66:
            raise ValueError(f"the tensor {name!r} has too many elements")
    if (0 if 0 in shape else bits) != 8 * (end - start):
        raise ValueError(f"the tensor {name!r} does not have the bytes that its shape needs")
    # PyTorch holds these in pairs.
    if kind == "F4":
        if not shape or shape[-1] % 2:
            raise ValueError(f"the tensor {name!r} has an odd number of F4 in a row")
        shape = [*shape[:-1], shape[-1] // 2]
    return Entry(base + start, base + end, name, dtype, shape)


def shards(index: bytes) -> dict[str, str]:
    """For each tensor, its file's name beside the index."""
    weights = _json_object(index).get("weight_map")
    if not isinstance(weights, dict):
        raise ValueError("it has no weight_map")
    for shard in weights.values():
        if not isinstance(shard, str) or name_fault(shard):
            raise ValueError(f"its shard {shard!r} is not a file beside it")
    return weights


def _json_object(text: bytes) -> dict[str, Any]:
    try:
        found = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its JSON is not valid: {error}") from None
    if not isinstance(found, dict):
        raise ValueError("its JSON is not an object")
    return found
