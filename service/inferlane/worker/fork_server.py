"""A process that imports once what many workers need, and forks them.

It runs no model code and keeps nothing of its workers. Each is forked twice, so that the server
adopts it, and the fork server can end at any time.
"""

import ctypes
import gc
import importlib
import json
import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from inferlane.core.errors import describe
from inferlane.ipc.launch import EXIT_CANNOT_FORK, ForkRequest, Launch, die_with_parent

_MAX_REQUEST_BYTES, _MAX_FDS = 1 << 16, 8
_ALWAYS = (
    "inferlane.worker.runtimes.triton_python.runtime",
    "inferlane.worker.runtimes.tensors.runtime",
)
_FORK_SAFE_THREAD = "jemalloc_bg_thd"  # which pandas starts if pyarrow is installed
_CUDA_NOT_INITIALIZED = 3


def serve(own: Launch) -> Launch:
    """Returns only in a new worker."""
    die_with_parent(own.lifeline_fd)
    imported: set[str] = set()
    requests = socket.socket(fileno=own.fork_fd)
    _prepare(_ALWAYS)
    while True:
        data, fds, _, _ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, _MAX_FDS)
        request = ForkRequest(*json.loads(data))
        if missing := [entry for entry in request.imports if entry not in imported]:
            _prepare(missing)
            imported.update(missing)
        if _fork_twice():
            requests.close()
            os.close(own.channel_fd)
            os.close(own.lifeline_fd)
            return _become_worker(request, *fds)
        for fd in fds:
            os.close(fd)


def _prepare(imports: Sequence[str]) -> None:
    """Exits unless it is still safe to fork. The server then starts these workers by exec."""
    try:
        for entry in imports:
            _import(entry)
        obstacle = _obstacle()
    except BaseException as error:  # a package that is half imported would hide its own error
        obstacle = f"it raised {describe(error)}"
    if obstacle:
        print(f"workers cannot share the import of {', '.join(imports)}, since {obstacle}")
        os._exit(EXIT_CANNOT_FORK)
    gc.collect()
    gc.freeze()  # or a worker's collections would write to the shared pages, and copy them


def _import(entry: str) -> None:
    """`entry` is `module` or `module:name`. The model reports one that does not exist."""
    module, _, name = entry.partition(":")
    try:
        imported = importlib.import_module(module)
        if name and not hasattr(imported, name):  # `hasattr` runs a lazy import too
            importlib.import_module(f"{module}.{name}")
    except ModuleNotFoundError as error:
        if not f"{module}.{name}.".startswith(f"{error.name}."):
            raise


def _obstacle() -> str:
    """Why a child of this process might not work, if there is a reason."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED:
            return "it initialized CUDA"
    except OSError:  # nothing has loaded the driver
        pass
    if not (child := os.fork()):  # OpenBLAS ends its threads at the first fork
        os._exit(0)
    os.waitpid(child, 0)
    threads = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    return "it started a thread" if len(threads) - threads.count(_FORK_SAFE_THREAD) > 1 else ""


def _fork_twice() -> bool:
    """True in the grandchild. In this process it returns once the grandchild is an orphan."""
    if child := os.fork():
        os.waitpid(child, 0)
        return False
    try:
        if not os.fork():
            return True
    except OSError:
        pass  # nobody reports a pid, so the server tries exec
    os._exit(0)


def _become_worker(request: ForkRequest, reply_fd: int, output_fd: int, *fds: int) -> Launch:
    os.setsid()
    for standard in (1, 2):
        os.dup2(output_fd, standard)
    os.close(output_fd)
    _show_in_ps(request.label)
    os.write(reply_fd, b"%d" % os.getpid())
    os.close(reply_fd)
    importlib.invalidate_caches()
    # Python's `random` reseeds itself after a fork, but these would repeat in every worker.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    return Launch.load(request.launch).with_fds(fds)


def _show_in_ps(label: str) -> None:
    """Overwrite the last argument, which the fork server was given long enough for any label."""
    room = len(os.fsencode(sys.argv[-1]))
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    if arguments_end := int(fields[46]):
        ctypes.memmove(arguments_end - 1 - room, os.fsencode(label).ljust(room, b"\0"), room)
