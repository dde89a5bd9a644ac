import duckdb

from minbert_fast.course.tasks import BUILT_IN
from minbert_fast.data.columns import Wanted, find_columns
from minbert_fast.data.complete_rows import CompleteRows
from minbert_fast.kinds.one_label.reading import read_examples


def read_as(path, task):
    """As a built-in task, or with None as whatever the file looks like."""
    wanted, labels = (BUILT_IN[task].wanted, BUILT_IN[task].kind) if task else (Wanted(), None)
    return read_examples(CompleteRows(find_columns(path, wanted)), labels)[0]


def write_parquet(path, names, rows):
    columns = ", ".join(f'unnest(?) as "{name}"' for name in names)
    with duckdb.connect() as database:
        values = list(map(list, zip(*rows, strict=True)))
        database.execute(f"create table rows as select {columns}", values)
        database.table("rows").write_parquet(str(path))
