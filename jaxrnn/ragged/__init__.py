"""From sequences of different lengths to `jaxrnn.scan`, and back.

Sequences come in four forms:

    a list of arrays     each `[length, ...]`
    values, offsets      all frames end to end; sequence `s` is `values[offsets[s]:offsets[s + 1]]`
    padded, lengths      `[sequences, time, ...]`, as `scan` takes them
    packed, a Packing    `[rows, time, ...]`, with several sequences in a row

Functions that take or give lists work on the host, in NumPy. The others work under `jit`, `grad`
and `vmap`, in time linear in the data. `values` may have room to spare after the last offset, so
that its shape can stay the same from batch to batch. That room reaches no result or gradient, and
comes back as zeros.
"""

from jaxrnn.ragged.buckets import Batch, bucket_length, bucketed_batches
from jaxrnn.ragged.indexing import sequence_gather, sequence_scatter
from jaxrnn.ragged.lists import from_list, pad, to_list, unpad
from jaxrnn.ragged.moves import from_padded, reverse, reverse_padded, take, to_padded
from jaxrnn.ragged.offsets import (
    lengths_from_offsets,
    offsets_from_lengths,
    offsets_from_segment_ids,
    segment_ids_from_offsets,
)
from jaxrnn.ragged.packing import Packing, pack
from jaxrnn.ragged.pooling import pool, pool_padded

__all__ = [
    "Batch",
    "Packing",
    "bucket_length",
    "bucketed_batches",
    "from_list",
    "from_padded",
    "lengths_from_offsets",
    "offsets_from_lengths",
    "offsets_from_segment_ids",
    "pack",
    "pad",
    "pool",
    "pool_padded",
    "reverse",
    "reverse_padded",
    "segment_ids_from_offsets",
    "sequence_gather",
    "sequence_scatter",
    "take",
    "to_list",
    "to_padded",
    "unpad",
]
