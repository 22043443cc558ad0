"""Opens and checks a store's file, and tells a damaged store from a failure to access it."""

import os
import sqlite3
from pathlib import Path

from memspan.errors import InputError, MemspanError
from memspan.store.schema import FORMAT_VERSION

_ACCESS_ERROR_CODES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
}
_WAL_HEADER_BYTES = 32
_WAL_FRAME_HEADER_BYTES = 24  # begins with the page number


def is_access_error(error: BaseException) -> bool:
    """Return true for a full disk, a size limit, a lock or a missing permission, which leave the store intact."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _ACCESS_ERROR_CODES


def translate_error(error: sqlite3.Error, path: Path) -> Exception:
    """Return the exception to raise for `error`. A misuse of the connection, or a refused value, stays as it is."""
    if is_access_error(error):
        return MemspanError(
            f"cannot access {path}: {error}. If the disk is full, free some space; otherwise check file size limits "
            "and permissions. Then repeat the command; the answers committed so far are kept."
        )
    if type(error) in (sqlite3.DatabaseError, sqlite3.OperationalError):
        return make_damage_error(path, str(error))
    return error


def make_damage_error(path: Path, reason: str) -> InputError:
    # SQLite quotes undecodable content, which can be long and contain line breaks.
    return InputError(f"the run store {path} is damaged: {reason.partition(' with text ')[0].splitlines()[0]}")


def connect_for_reading(path: Path) -> sqlite3.Connection:
    """Reading a store in WAL mode normally creates two files beside it. Where that is impossible, do without them."""
    if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        parameters = "mode=rw"
    elif _get_companion_path(path, "shm").exists():  # a run is in progress, or was killed
        parameters = "mode=ro"
    else:
        return _connect_without_locks(path)
    try:
        return _connect(path, parameters)
    except sqlite3.OperationalError as error:
        if not is_access_error(error) or error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise
        return _connect_without_locks(path)


def _connect_without_locks(path: Path) -> sqlite3.Connection:
    if _get_companion_path(path, "wal").exists():  # `immutable` would ignore the commits in it
        # In exclusive mode the log's index is in memory, and this VFS takes no lock.
        return _connect(path, "mode=ro&vfs=unix-none", "PRAGMA locking_mode = EXCLUSIVE;")
    return _connect(path, "mode=ro&immutable=1")


def _connect(path: Path, parameters: str, setup_script: str = "") -> sqlite3.Connection:
    """Return a connection inside a read transaction, so that it sees one snapshot of the store."""
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?{parameters}", uri=True, isolation_level=None)
    try:
        connection.executescript(f"{setup_script} PRAGMA temp_store = MEMORY; BEGIN; PRAGMA user_version;")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def read_format_version(connection: sqlite3.Connection, path: Path) -> int:
    """Return the file's format version, or 0 if it has no tables yet. Raise InputError if it is truncated."""
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has store format {version}, and this memspan reads up to {FORMAT_VERSION}. "
            "Upgrade memspan to open it."
        )
    # SQLite detects missing pages, but pads an incomplete page with zeros.
    (page_size,) = connection.execute("PRAGMA page_size").fetchone()
    page_count, extra_bytes = divmod(path.stat().st_size, page_size)
    if extra_bytes and not _is_page_in_log(path, page_count + 1, page_size):
        raise make_damage_error(path, f"it is truncated; its last page has {extra_bytes:,} of {page_size:,} bytes")
    if version:
        connection.execute("SELECT * FROM parts").fetchall()
    return version


def _is_page_in_log(path: Path, page_number: int, page_size: int) -> bool:
    """A full disk can interrupt the copying of a page from the write-ahead log, which then still has all of it."""
    log_path = _get_companion_path(path, "wal")
    if not log_path.exists():
        return False
    with log_path.open("rb") as log_file:
        for offset in range(_WAL_HEADER_BYTES, log_path.stat().st_size, _WAL_FRAME_HEADER_BYTES + page_size):
            log_file.seek(offset)
            if int.from_bytes(log_file.read(4)) == page_number:
                return True
    return False


def _get_companion_path(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}-{suffix}")
