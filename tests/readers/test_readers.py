import io
from collections import Counter
from importlib.util import find_spec
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rec_spark import RecSparkError, storage
from rec_spark.readers.batches import read_batches
from rec_spark.readers.packing import pack
from rec_spark.readers.parquet import read_with_arrow, read_with_petastorm, row_groups
from rec_spark.readers.plan import Position, RowGroup, assign_in_order, cut, remaining_epochs
from rec_spark.testing.rows import FEATURES, random_rows, write_rows
from tests.plain import column_types

pytestmark = pytest.mark.core
needs_petastorm = pytest.mark.skipif(not find_spec("petastorm"), reason="Petastorm is not installed")
READERS = [read_with_arrow, pytest.param(read_with_petastorm, marks=needs_petastorm)]


def numbered_files(folder, sizes):
    starts = np.cumsum(sizes) - sizes
    for number, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        rows = pa.table({"row": np.arange(start, start + size, dtype=np.int32)})
        pq.write_table(rows, folder / f"{number}.parquet", row_group_size=300)
    return row_groups([str(folder / f"{number}.parquet") for number in range(len(sizes))])


def rows_of(assignment, rank, first, last):
    slices = cut(assignment.unread(rank, first), 0, sum(assignment.size(rank, step) for step in range(first, last)))
    return [(group.file, row) for group, start, stop in slices for row in range(start, stop)]


@pytest.mark.parametrize("reader", READERS)
def test_uneven_files_on_three_ranks_deal_each_row_once_in_equal_steps(tmp_path, reader):
    groups = numbered_files(tmp_path, [0, 1, 7, 1000])
    assignment = next(remaining_epochs(groups, Position(), ranks=3, batch_size=50, seed=0)).assignment

    by_rank = [
        list(read_batches(assignment, rank=rank, types={"row": "int32"}, reader=reader, shuffle=[0]))
        for rank in range(3)
    ]

    rows = [row for batches in by_rank for batch in batches for row in batch.columns["row"]]
    assert sorted(rows) == list(range(1008))
    assert rows != sorted(rows)
    assert [len(batches) for batches in by_rank] == [7, 7, 7]  # 336 rows each, at most 50 a step


def test_a_large_row_group_is_shuffled_in_runs_that_keep_each_row_whole(tmp_path):
    rows = np.arange(2**17 + 5, dtype=np.int32)
    pq.write_table(pa.table({"row": rows, "bag": pack(rows.repeat(rows % 3), rows % 3)}), tmp_path / "rows.parquet")
    assignment = assign_in_order(row_groups([str(tmp_path / "rows.parquet")]), ranks=3, batch_size=1024)
    reading = {"types": {"row": "int32", "bag": "int32"}, "reader": read_with_arrow}

    epochs = [
        [
            batch.columns
            for rank in range(3)
            for batch in read_batches(assignment, rank=rank, shuffle=[epoch], **reading)
        ]
        for epoch in range(2)
    ]

    for batches in epochs:
        np.testing.assert_equal(np.sort(np.concatenate([batch["row"] for batch in batches])), rows)
        assert all(np.array_equal(batch["bag"], batch["row"].repeat(batch["row"] % 3)) for batch in batches)
    assert len(np.intersect1d(epochs[0][0]["row"], epochs[1][0]["row"])) < 100


@pytest.mark.parametrize("cores", [1, 4])
def test_neighbours_in_one_epoch_are_not_neighbours_in_the_next_on_any_number_of_cores(tmp_path, cores):
    assignment = assign_in_order(numbered_files(tmp_path, [20_000, 50, 9000]), ranks=1, batch_size=2048)

    def rows(epoch, cores):
        reading = {"types": {"row": "int32"}, "reader": read_with_arrow, "shuffle": [epoch], "cores": cores}
        return np.concatenate([batch.columns["row"] for batch in read_batches(assignment, rank=0, **reading)]).tolist()

    first, second = rows(0, cores), rows(1, cores)

    assert first == rows(0, 1)
    # By chance, each row group of 300 keeps about one pair.
    assert len(set(pairwise(first)) & set(pairwise(second))) < len(first) / 200


@pytest.mark.parametrize("reader", READERS)
def test_each_row_group_is_shuffled_in_numpys_order_for_its_seed_and_nothing_is_printed(tmp_path, reader, capsys):
    # A checkpoint holds a position in this order.
    assignment = assign_in_order(numbered_files(tmp_path, [500]), ranks=1, batch_size=500)

    (batch,) = read_batches(assignment, rank=0, types={"row": "int32"}, reader=reader, shuffle=[0, 7])

    first, second = (np.random.default_rng([0, 7, *group]).permutation(group[1]) for group in ((0, 300), (1, 200)))
    assert batch.columns["row"].tolist() == [*first, *(300 + second)]
    assert not capsys.readouterr().out


@given(rows=st.integers(1, 500), ranks=st.integers(1, 8), batch_size=st.integers(1, 20))
def test_ranks_have_equal_batches_in_every_step_but_the_last(rows, ranks, batch_size):
    assignment = assign_in_order([RowGroup("a", 0, rows)], ranks=ranks, batch_size=batch_size)

    for step in range(assignment.steps - 1):
        assert len({assignment.size(rank, step) for rank in range(ranks)}) == 1


@pytest.mark.parametrize("reader", READERS)
def test_an_epoch_fetches_each_row_group_of_an_object_store_once(tmp_path, reader, monkeypatch):
    path = write_rows(tmp_path / "a.parquet", random_rows(FEATURES, 400_000), FEATURES, row_group_size=100_000)
    content = storage.read_bytes(path)
    fetched = []

    class CountedFile(io.BytesIO):
        def read(self, size=-1):
            fetched.append(len(data := super().read(size)))
            return data

    monkeypatch.setattr(storage, "open_file", lambda path, cache_type: CountedFile(content))
    assignment = assign_in_order(row_groups(["s3://lake/a.parquet"]), ranks=1, batch_size=50_000)
    batches = list(read_batches(assignment, rank=0, types=column_types(FEATURES, weighted=False), reader=reader))

    assert sum(len(batch.columns["label"]) for batch in batches) == 400_000
    # The rest is the footer, which each row group needs.
    assert 0.9 * len(content) < sum(fetched) < len(content) + 6 * 2**16 + 50_000


def test_a_rank_with_no_rows_still_takes_the_step(tmp_path):
    assignment = assign_in_order(numbered_files(tmp_path, [1]), ranks=3, batch_size=8)

    by_rank = [
        list(read_batches(assignment, rank=rank, types={"row": "int32"}, reader=read_with_arrow)) for rank in range(3)
    ]

    assert [[len(batch.columns["row"]) for batch in batches] for batches in by_rank] == [[0], [0], [1]]


@needs_petastorm
@pytest.mark.parametrize("lists", [None, [3, 1, 40, 7, 49] * 5], ids=["rows", "lists"])
def test_petastorm_and_arrow_give_identical_batches(tmp_path, lists):
    folder = tmp_path / "odd #name? 100%"
    folder.mkdir()
    files = [
        write_rows(
            folder / f"{seed}.parquet", random_rows(FEATURES, 500, seed=seed), FEATURES, lists=lists, row_group_size=11
        )
        for seed in range(2)
    ]
    assignment = next(remaining_epochs(row_groups(files)[:9], Position(), ranks=2, batch_size=8, seed=1)).assignment
    types = column_types(FEATURES, weighted=False)

    by_arrow, by_petastorm = (
        list(read_batches(assignment, rank=1, types=types, reader=reader, shuffle=[1, 0]))
        for reader in (read_with_arrow, read_with_petastorm)
    )

    assert len(by_arrow) == len(by_petastorm) == assignment.steps > 2
    for first, second in zip(by_arrow, by_petastorm, strict=True):
        np.testing.assert_equal(vars(first), vars(second))
        assert {name: values.dtype for name, values in second.columns.items()} == types


@given(
    sizes=st.lists(st.integers(1, 60), min_size=1, max_size=6),
    batch_size=st.integers(1, 9),
    resume_history=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5)), max_size=4),
)
def test_an_epoch_reads_each_row_once_however_often_the_ranks_change(sizes, batch_size, resume_history):
    groups = [RowGroup(str(number), 0, size) for number, size in enumerate(sizes)]
    position, seen = Position(), Counter()

    for ranks, steps in [*resume_history, (2, 10**6)]:
        remainder = next(remaining_epochs(groups, position, ranks=ranks, batch_size=batch_size, seed=3))
        last = min(remainder.first_step + steps, remainder.assignment.steps)
        for rank in range(ranks):
            seen.update(rows_of(remainder.assignment, rank, remainder.first_step, last))
        assert max(remainder.assignment.size(rank, step) for rank in range(ranks) for step in range(last)) <= batch_size
        position = remainder.position_after(last - 1)
        if position.epoch:
            break

    assert seen == Counter((group.file, row) for group in groups for row in range(group.rows))


def test_each_epoch_has_its_own_order():
    groups = [RowGroup(str(number), 0, 5) for number in range(20)]

    first, second = islice(remaining_epochs(groups, Position(), ranks=2, batch_size=4, seed=0), 2)

    assert first.assignment.slices != second.assignment.slices
    assert sorted(first.assignment.slices) == sorted(second.assignment.slices)


@pytest.mark.parametrize("reader", READERS)
def test_a_file_vacuumed_mid_epoch_is_an_error(tmp_path, reader):
    assignment = assign_in_order(numbered_files(tmp_path, [10, 10, 10, 10]), ranks=1, batch_size=5)
    batches = read_batches(assignment, rank=0, types={"row": "int32"}, reader=reader)
    next(batches)

    (tmp_path / "3.parquet").unlink()

    with pytest.raises(RecSparkError, match=r"3\.parquet .* is gone. Was the table vacuumed"):
        list(batches)
