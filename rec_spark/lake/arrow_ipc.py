"""An Arrow table as bytes, which Spark carries without reading them."""

import pyarrow as pa


def to_block(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def from_block(block: pa.Buffer | bytes) -> pa.Table:
    return pa.ipc.open_stream(block).read_all()
