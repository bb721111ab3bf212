"""What each tool does on a mount. The first argument names a function, and the others are its arguments."""

from __future__ import annotations

import os
import sys
from pathlib import Path

ROWS = 10
APPENDS = 4


def rows(writer: str):
    import pyarrow

    return pyarrow.table({"writer": [writer] * ROWS, "value": range(ROWS)})


def lance_append(table: str, writer: str, times: str) -> None:
    import lance

    for _ in range(int(times)):
        lance.write_dataset(rows(writer), table, mode="append" if Path(table).exists() else "create")


def lance_count(table: str) -> None:
    import lance

    print(sorted(count.as_py()["counts"] for count in lance.dataset(table).to_table()["writer"].value_counts()))


def delta_append(table: str, writer: str, times: str) -> None:
    import deltalake

    for _ in range(int(times)):
        deltalake.write_deltalake(table, rows(writer), mode="append")


def delta_count(table: str) -> None:
    import deltalake

    writers = deltalake.DeltaTable(table).to_pyarrow_table()["writer"]
    print(sorted(count.as_py()["counts"] for count in writers.value_counts()))


def zarr_write(store: str, name: str) -> None:
    import zarr

    array = zarr.open_group(store, mode="a").create_array(
        f"outer/inner/{name}", shape=(8, 8), chunks=(4, 4), dtype="i4"
    )
    array[:] = len(name)


def zarr_sum(store: str) -> None:
    import zarr

    print(
        sorted((name, int(array[:].sum())) for name, array in zarr.open_group(store, mode="r")["outer/inner"].arrays())
    )


def parquet_write(folder: str, writer: str) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_to_dataset(rows(writer), folder, partition_cols=["writer"])


def parquet_count(folder: str) -> None:
    import pyarrow.parquet

    print(pyarrow.parquet.read_table(folder).num_rows)


def lmdb_write(folder: str) -> None:
    import lmdb

    with lmdb.open(folder, map_size=32 << 20) as database, database.begin(write=True) as transaction:
        for index in range(2000):
            transaction.put(str(index).encode(), index.to_bytes(4) * 1000)


def lmdb_read(folder: str) -> None:
    """With its defaults, it opens both of its files for writing."""
    import lmdb

    with lmdb.open(folder, map_size=32 << 20) as database, database.begin() as transaction:
        print(sum(value == int(key).to_bytes(4) * 1000 for key, value in transaction.cursor()))


def loader_sum() -> None:
    """Workers pass their tensors on through sockets in TMPDIR."""
    import torch

    print(sum(int(batch.sum()) for batch in torch.utils.data.DataLoader(range(100), batch_size=10, num_workers=2)))


def trainer_rotate(run: str) -> None:
    from transformers.trainer_utils import rotate_checkpoints

    rotate_checkpoints(run, save_total_limit=2, use_mtime=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    # At a normal exit pyarrow waits for its threads, and one that is calling into deltalake then waits for ever.
    sys.stdout.flush()
    os._exit(0)
