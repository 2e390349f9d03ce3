"""Starts a worker on the interpreter of a model's own environment.

Running this folder puts it first on `sys.path`. It stands in for the server's site-packages, of
which it shows only our two packages, also to the children that `multiprocessing` spawns.
"""

from inferlane.worker.main import main

if __name__ == "__main__":
    main()
