"""Runs `outrider serve` for the tools that measure it."""

import contextlib
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path


@contextlib.contextmanager
def serving(
    outrider: Path, arguments: list[str], log: Path | None = None, wrapper: Sequence[str] = ()
) -> Iterator[int]:
    """The port of a server that lasts as long as the context. Its output is appended to `log`."""
    command = [*wrapper, str(outrider), "serve", *arguments, "--port", "0"]
    with tempfile.TemporaryDirectory() as folder:
        log = log or Path(folder, "log")
        with log.open("ab") as output:
            start = output.tell()
            server = subprocess.Popen(command, stdout=output, stderr=output)
        with server:
            try:
                while True:
                    ended = server.poll() is not None
                    said = log.read_bytes()[start:].decode(errors="replace")
                    if ended:
                        raise RuntimeError(f"the server did not start:\n{said}")
                    if address := re.search(r"http://127\.0\.0\.1:(\d+)\D", said):
                        yield int(address[1])
                        return
                    time.sleep(0.05)
            finally:
                server.terminate()
