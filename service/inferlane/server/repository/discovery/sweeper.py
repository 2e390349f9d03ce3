"""A program that waits for its standard input to end, and then removes a server's uploads.

Its argument is the start of their paths. As a process of its own it outlives a server that is
killed.
"""

import glob
import shutil
import signal
import sys

if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # systemd signals every process at once
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.read()
    for folder in glob.glob(glob.escape(sys.argv[1]) + "*"):
        shutil.rmtree(folder, ignore_errors=True)
