"""Returning the heap's free pages to the operating system."""

import ctypes
import platform


def release_free_memory() -> None:
    """Release the free pages between glibc's live allocations. No allocator setting changes.

    Small long-lived allocations, such as oneDNN's cached kernels, split the blocks that tensors
    have freed. Tensors of the same size no longer fit there, so the heap keeps growing.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
