"""Tunes glibc's malloc for a process that moves large tensors."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_HBLKHD, _UORDBLKS = 4, 7  # the bytes in mapped blocks, and in all others
_LIBC = ctypes.CDLL(None)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def keep_large_blocks(*, for_all_threads: bool = False) -> None:
    """Reuse freed tensors' pages. By default each one is unmapped and faulted in again."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc took before 2.35
        mallopt(_M_MMAP_THRESHOLD, 128 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        if for_all_threads:  # the other threads' heaps hold 64 MiB, and are unmapped once empty
            mallopt(_M_ARENA_MAX, 1)


def give_back_free_blocks() -> None:
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def bytes_in_use() -> int:
    """Of the heap, for all threads. Always 0 without glibc 2.33 or later."""
    if not (mallinfo := getattr(_LIBC, "mallinfo2", None)):
        return 0
    mallinfo.restype = _MallocInfo
    fields = mallinfo().fields
    return int(fields[_HBLKHD] + fields[_UORDBLKS])
