import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from mapvl.training.utils.errors import UsageError
from mapvl.training.utils.sqlite_store import SqliteStore, StoreFormat

STORE_FORMAT = StoreFormat("test store", "CREATE TABLE IF NOT EXISTS numbers (value INTEGER);")


@pytest.fixture
def store(tmp_path):
    with SqliteStore(tmp_path / "new directory?#%" / "store.sqlite", STORE_FORMAT) as store:
        insert_number(store, 0)
        yield store


def insert_number(store, value):
    with store.transaction() as connection:
        connection.execute("INSERT INTO numbers VALUES (?)", (value,))


def read_numbers(store):
    with store.transaction() as connection:
        return sorted(value for (value,) in connection.execute("SELECT value FROM numbers"))


def test_rows_written_by_threads_are_visible_to_a_pickled_copy(store):
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda value: insert_number(store, value), range(1, 10)))
    with pickle.loads(pickle.dumps(store)) as copy:
        assert read_numbers(copy) == list(range(10))
    assert store.path.is_file()


def test_exception_rolls_back_the_transaction(store):
    with pytest.raises(ZeroDivisionError), store.transaction() as connection:
        connection.execute("INSERT INTO numbers VALUES (1)")
        raise ZeroDivisionError
    assert read_numbers(store) == [0]


def test_read_only_store_rejects_writes(store):
    with SqliteStore(store.path, STORE_FORMAT, read_only=True) as reader:
        assert read_numbers(reader) == [0]
        with pytest.raises(UsageError, match="readonly"):
            insert_number(reader, 1)


def test_newer_format_raises_usage_error(tmp_path):
    with SqliteStore(tmp_path / "store.sqlite", replace(STORE_FORMAT, version=2)) as newer:
        insert_number(newer, 0)
    with pytest.raises(UsageError, match="has format 2, which needs a newer mapvl"):
        read_numbers(SqliteStore(newer.path, STORE_FORMAT))


def test_corrupt_file_raises_usage_error_with_its_path(tmp_path):
    (path := tmp_path / "store.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(UsageError, match="cannot use the test store") as error:
        read_numbers(SqliteStore(path, STORE_FORMAT))
    assert str(path) in str(error.value)
