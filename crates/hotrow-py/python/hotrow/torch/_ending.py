"""What becomes of a store that nobody has closed. It is flushed, unless an uncaught exception has ended the work."""

import atexit
import gc
import logging
import multiprocessing.util
import os
import sys
import threading
import traceback
import uuid
import weakref
from types import FrameType, TracebackType
from typing import Protocol

from hotrow import _native

_log = logging.getLogger("hotrow")


class Store(Protocol):
    folder: str
    has_open_store: bool
    # Marks the exception that was being handled when the store was opened, which is therefore no failure of its work.
    earlier_failure: uuid.UUID | None

    @property
    def is_half_written(self) -> bool: ...
    @property
    def needs_flush(self) -> bool: ...
    def close(self) -> None: ...
    def discard(self) -> None: ...


_open: weakref.WeakSet[Store] = weakref.WeakSet()
# Stores that were garbage-collected during an exception. It is not yet known whether that will end the process.
_undecided: list[Store] = []
_failed_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_watched_process: int | None = None
# In a `multiprocessing` worker, the frame that catches its exception.
_worker: FrameType | None = None


def watch(store: Store) -> None:
    """Makes sure that `store` is flushed or discarded when the process ends."""
    global _watched_process, _worker
    _open.add(store)
    store.earlier_failure = _present_failure()
    if _watched_process is None:
        _watched_process = os.getpid()
        _note_failing_threads()
    if _worker is None and multiprocessing.parent_process() is not None:
        frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
        _worker = next((frame for frame, _ in frames if frame.f_code.co_name == "_bootstrap"), None)
        # A worker may never run `atexit`. Python 3.11 runs this finalizer while the exception propagates, and 3.13 later.
        multiprocessing.util.Finalize(None, lambda: _end_all(is_failure(sys.exc_info()[1])), exitpriority=0)


def forget(store: Store) -> None:
    _open.discard(store)


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


def _present_failure() -> uuid.UUID | None:
    """A mark for the exception that is being handled. Keeping the exception itself would keep all its frames."""
    error = sys.exc_info()[1]
    return vars(error).setdefault("_hotrow_mark", uuid.uuid4()) if is_failure(error) else None


def _has_worker_failed() -> bool:
    return _worker is not None and bool(_worker.f_locals.get("exitcode"))


def collect(store: Store, frame: FrameType | None) -> None:
    """Ends a store that has become garbage while `frame` was running."""
    if os.getpid() != _watched_process:
        return
    if threading.current_thread() in _failed_threads:
        _end(store, has_failed=True)
    elif _present_failure() not in (None, store.earlier_failure) or (frame is not None and _is_unwinding(frame)):
        _undecided.append(store)
    else:
        _end(store, has_failed=False)


def _is_unwinding(frame: FrameType) -> bool:
    """Whether an exception is propagating through `frame`. Finalizers cannot see it, but its traceback has the frame."""
    return any(type(each) is TracebackType and each.tb_lasti == frame.f_lasti for each in gc.get_referrers(frame))


def end_undecided(has_failed: bool = False) -> None:
    """Ends the stores that were collected during an exception.

    Building another module calls this: the program has survived the exception, and may need the folder or the memory.
    """
    while _undecided and os.getpid() == _watched_process:
        _end(_undecided.pop(), has_failed)


def _end(store: Store, has_failed: bool) -> None:
    try:
        if has_failed or _has_worker_failed():
            return
        if not os.path.exists(store.folder):
            # This is not a failure: a temporary folder is often deleted before its module.
            if store.needs_flush:
                _log.warning("the store in %s was moved or deleted, so its latest changes are not flushed", store.folder)
        elif store.is_half_written:
            _log.error("the store in %s stays at its last flush, since a write or a load did not finish", store.folder)
            _native.exit_with_failure()
        else:
            store.close()
    except Exception as error:  # noqa: BLE001
        # There is no caller to raise it to. If the store did close, it is whole, and the error is an earlier batch's.
        print(f"hotrow: while closing the store in {store.folder}: {error}", file=sys.stderr)
        if store.has_open_store:
            _native.exit_with_failure()
    finally:
        store.discard()


def _end_all(has_failed: bool) -> None:
    if os.getpid() == _watched_process:
        end_undecided(has_failed)
        for store in list(_open):
            _end(store, has_failed)


def _note_failing_threads() -> None:
    """Records the threads that die of an exception. Their variables are collected only after Python has cleared it."""
    earlier_hook = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        if failure.thread is not None and is_failure(failure.exc_value):
            _failed_threads.add(failure.thread)
        earlier_hook(failure)

    threading.excepthook = hook


@atexit.register
def _at_exit() -> None:
    # An interactive prompt and a test runner also set `last_traceback`, but the exception did not end the process.
    last = getattr(sys, "last_traceback", None)
    _end_all(last is not None and last.tb_frame.f_back is None and not hasattr(sys, "ps1"))
