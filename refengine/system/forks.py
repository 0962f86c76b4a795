"""Locks that survive `os.fork`, and so `multiprocessing`.

A forked child has only the thread that forked. If another thread was in the middle of a decode,
the child would find its lock held for ever, and its work half done. So a fork waits until it can
take every one of these locks, and both processes then release them.
"""

import itertools
import os
import threading
import weakref

_locks: "weakref.WeakValueDictionary[int, threading.RLock]" = weakref.WeakValueDictionary()
_ages = itertools.count()
_forking = threading.RLock()  # held while a lock is added, and by the one thread that is forking
_held: "list[threading.RLock]" = []


def fork_safe_lock() -> "threading.RLock":
    """A reentrant lock. Whoever needs two of them must take the newer one first."""
    with _forking:
        lock = _locks[next(_ages)] = threading.RLock()
    return lock


def _take_all() -> None:
    _forking.acquire()
    _held.append(_forking)
    for lock in reversed(list(_locks.values())):
        lock.acquire()
        _held.append(lock)


def _release_all() -> None:
    held, _held[:] = _held[::-1], []
    for lock in held:
        lock.release()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
