"""A tower's output states on disk, under keys that are derived from content and therefore cannot become stale."""

import hashlib
import json
import socket
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from mapvl.training.utils.sqlite_store import SqliteStore, StoreFormat

# Increment this when a change to image decoding, to resizing or to a tower's wrapper changes the tower's output.
FEATURES_VERSION = 1
STORE_FORMAT = StoreFormat("feature cache", "CREATE TABLE IF NOT EXISTS states (key BLOB PRIMARY KEY, value BLOB);")


def compute_fingerprint(tower: nn.Module, *settings: object) -> str:
    """Returns a hash of the weights of `tower`, and of the `settings` that its output depends on."""
    description = json.dumps([FEATURES_VERSION, transformers.__version__, *settings], sort_keys=True, default=str)
    digest = hashlib.sha256(description.encode())
    for tensor in tower.parameters():
        digest.update(tensor.detach().to("cpu", copy=True).contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def get_machine_id() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:12]


class FeatureCache:
    """Maps the content of a tower's input to its states (tokens, hidden_size), which are stored in fp32.

    SQLite's locks are unreliable on a network file system. So each machine writes only its own file in `directory`,
    and opens the files of other machines read-only.

    Args:
        fingerprint: identifies the tower, and begins the file names.
        bf16: whether states are computed under bf16 autocast. `None` leaves the caller's autocast in effect.
    """

    def __init__(self, directory: Path, fingerprint: str, hidden_size: int, bf16: bool | None = None) -> None:
        self.fingerprint, self.hidden_size, self.bf16 = fingerprint, hidden_size, bf16
        self.own_store = SqliteStore(directory / f"{fingerprint}-{get_machine_id()}.sqlite", STORE_FORMAT)
        self.stores: list[SqliteStore] = []
        self.find_stores()

    def find_stores(self) -> None:
        """Lists the files to read. Another machine's file is skipped if it has an unfinished transaction."""
        self.close()
        own_path = self.own_store.path
        self.stores = [self.own_store] if own_path.exists() else []
        for path in sorted(own_path.parent.glob(f"{self.fingerprint}-*.sqlite")):
            if path != own_path and path.stat().st_size and not path.with_name(f"{path.name}-journal").exists():
                self.stores.append(SqliteStore(path, STORE_FORMAT, read_only=True))

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        """Returns the context in which this cache's states must be computed."""
        return nullcontext() if self.bf16 is None else torch.autocast(device.type, torch.bfloat16, enabled=self.bf16)

    def __contains__(self, key: bytes) -> bool:
        for store in self.stores:
            with store.transaction() as connection:
                if connection.execute("SELECT 1 FROM states WHERE key = ?", (key,)).fetchone():
                    return True
        return False

    def __getitem__(self, key: bytes) -> np.ndarray:
        for store in self.stores:
            with store.transaction() as connection:
                row = connection.execute("SELECT value FROM states WHERE key = ?", (key,)).fetchone()
            if row is not None:
                try:
                    return np.frombuffer(row[0], dtype=np.float32).reshape(-1, self.hidden_size)
                except (TypeError, ValueError) as error:
                    raise store.make_error(error) from None
        raise KeyError(key)

    def write_states(self, keys: Sequence[bytes], states: Iterable[Tensor]) -> None:
        rows = list(zip(keys, (item.float().numpy(force=True).tobytes() for item in states), strict=True))
        with self.own_store.transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO states VALUES (?, ?)", rows)
        if self.own_store not in self.stores:
            self.stores.insert(0, self.own_store)

    def read_states(self, keys: Sequence[bytes], length: int | None = None) -> Tensor:
        """Returns (keys, length, hidden_size), padded with zeros. By default `length` is that of the longest item."""
        items = [self[key] for key in keys]
        batch = np.zeros((len(items), length or max(map(len, items)), self.hidden_size), dtype=np.float32)
        for row, item in zip(batch, items, strict=True):
            row[: len(item)] = item
        return torch.from_numpy(batch)

    def close(self) -> None:
        for store in self.stores:
            store.close()
