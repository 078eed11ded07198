"""The structs of XLA's foreign function interface that a handler touches.

Names follow `xla/ffi/api/c_api.h`, less the prefix `XLA_FFI_`. A test holds every offset against
the copy of that header in jaxlib.
"""

from ctypes import POINTER, Structure, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

# The version of the interface that these structs follow. XLA runs handlers of older versions than
# its own, and refuses one whose layout it no longer keeps.
VERSION = (0, 3)

CONSTANTS = {
    "DataType_PRED": 1,
    "DataType_S32": 4,
    "DataType_F16": 10,
    "DataType_F32": 11,
    "DataType_BF16": 16,
    "Error_Code_INVALID_ARGUMENT": 3,
    "Error_Code_RESOURCE_EXHAUSTED": 8,
    "Extension_Metadata": 1,
}
DATA_TYPES = {
    "bool": "PRED",
    "int32": "S32",
    "float16": "F16",
    "float32": "F32",
    "bfloat16": "BF16",
}


def _struct(name: str, **fields: Any) -> Any:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


def _extensible(name: str, **fields: Any) -> Any:
    return _struct(name, struct_size=c_size_t, extension_start=c_void_p, **fields)


ApiVersion = _extensible("Api_Version", major_version=c_int32, minor_version=c_int32)
Metadata = _struct("Metadata", struct_size=c_size_t, api_version=ApiVersion, traits=c_uint32)
Extension = _struct("Extension_Base", struct_size=c_size_t, type=c_int32, next=c_void_p)
MetadataExtension = _struct(
    "Metadata_Extension", extension_base=Extension, metadata=POINTER(Metadata)
)

Buffer = _extensible("Buffer", dtype=c_int32, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
Args = _extensible("Args", size=c_int64, types=c_void_p, args=POINTER(c_void_p))
Rets = _extensible("Rets", size=c_int64, types=c_void_p, rets=POINTER(c_void_p))
Attrs = _extensible("Attrs", size=c_int64, types=c_void_p, names=c_void_p, attrs=c_void_p)

# XLA's functions, in order. Each takes one struct of arguments and returns an error or null.
_FUNCTIONS = """
    Error_Create Error_GetMessage Error_Destroy Handler_Register Stream_Get Type_Register
    ExecutionContext_Get State_Set State_Get DeviceMemory_Allocate DeviceMemory_Free
    ThreadPool_Schedule ThreadPool_NumThreads Future_Create Future_SetAvailable
"""
Api = _extensible(
    "Api",
    api_version=ApiVersion,
    internal_api=c_void_p,
    **{f"XLA_FFI_{name}": c_void_p for name in _FUNCTIONS.split()},
)
ARGUMENTS = {
    name: _extensible(f"{name}_Args", **fields)
    for name, fields in {
        "Error_Create": {"message": c_void_p, "errc": c_int32},
        "Error_Destroy": {"error": c_void_p},
        "Future_Create": {"future": c_void_p},
        "Future_SetAvailable": {"future": c_void_p},
        "ThreadPool_Schedule": {"ctx": c_void_p, "task": c_void_p, "data": c_void_p},
    }.items()
}
"""The arguments of the functions that we call."""

CallFrame = _extensible(
    "CallFrame",
    api=POINTER(Api),
    ctx=c_void_p,
    stage=c_int32,
    args=Args,
    rets=Rets,
    attrs=Attrs,
    future=c_void_p,
)
