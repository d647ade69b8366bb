"""64-bit hashes of Arrow values that are the same in every process and for any chunking."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NULL_HASH = np.uint64(0x9E3779B97F4A7C15)
_BATCH_BYTES = 8 * 2**20


def hash_rows(table: pa.Table) -> np.ndarray:
    """Return one hash per row, independent of the column order."""
    batch_rows = max(1, len(table) * _BATCH_BYTES // (table.nbytes or 1))
    batches = table.select(sorted(table.column_names)).to_batches(batch_rows)
    hashes = [_hash_values(batch.to_struct_array()) for batch in batches]
    return np.concatenate([np.empty(0, np.uint64), *hashes])


def _hash_values(array: pa.Array) -> np.ndarray:
    dtype = array.type
    if pa.types.is_dictionary(dtype):
        return _hash_values(array.dictionary_decode())
    if isinstance(dtype, pa.BaseExtensionType):
        return _hash_values(array.storage)
    if pa.types.is_floating(dtype):
        hashes = array.cast(pa.float64()).fill_null(0).to_numpy().view(np.uint64)
    elif pa.types.is_temporal(dtype) and dtype.bit_width <= 64:
        return _hash_values(array.view(pa.int64() if dtype.bit_width == 64 else pa.int32()))
    elif pa.types.is_integer(dtype) or pa.types.is_boolean(dtype):
        hashes = array.cast(pa.uint64(), safe=False).fill_null(0).to_numpy()
    elif pa.types.is_struct(dtype):
        hashes = np.zeros(len(array), np.uint64)
        for field in array.flatten():
            hashes = _mix_bits(hashes) + _hash_values(field)
    elif isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not (
        pa.types.is_map(dtype)
    ):
        hashes = _hash_lists(array)
    else:
        encoded = (v if isinstance(v, bytes) else str(v).encode() for v in array.to_pylist())
        digests = b"".join(hashlib.blake2b(value, digest_size=8).digest() for value in encoded)
        hashes = np.frombuffer(digests, "<u8")
    return np.where(array.is_null().to_numpy(zero_copy_only=False), _NULL_HASH, _mix_bits(hashes))


def _hash_lists(array: pa.Array) -> np.ndarray:
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    offsets = np.append(0, lengths.cumsum())
    indices = (np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)).astype(np.uint64)
    sums = _mix_bits(_hash_values(array.flatten()) + indices).cumsum()
    return np.diff(np.append(np.uint64(0), sums)[offsets])


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 step: a bijection in which every input bit affects every output bit."""
    values = values + _NULL_HASH
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)
