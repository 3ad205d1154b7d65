"""A layer norm over TLS through the SDK, beside an `ssl` socket echo of the same bytes and beside plain HTTP."""

import socket
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.rivals import tls_echo
from benchmarks.timing import interleaved, save
from quantwire import Client
from quantwire_kernels.engine.sample_calls import random_array
from tests.support.certificates import tls_flags, write_certificate
from tests.support.server import free_port, running_server

SIZES = {"16 KiB": 1, "1 MiB": 64, "16 MiB": 1024}


def measure(x, files, secure, plain):
    port, back = free_port(), np.empty(x.nbytes, np.uint8)
    with subprocess.Popen(
        [sys.executable, tls_echo.__file__, *files, str(port), str(x.nbytes)], stdout=subprocess.PIPE
    ) as peer:
        peer.stdout.readline()
        context = ssl.create_default_context(cafile=files[0])
        with context.wrap_socket(
            socket.create_connection(("127.0.0.1", port)), server_hostname="127.0.0.1"
        ) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

            def echo():
                connection.sendall(x.data.cast("B"))
                tls_echo.receive(connection, back.data)

            echo()
            assert back.tobytes() == x.tobytes() and np.array_equal(secure.layer_norm(x), plain.layer_norm(x))
            ways = {"tls": lambda: secure.layer_norm(x), "echo": echo, "plain": lambda: plain.layer_norm(x)}
            return interleaved(ways, rounds=9, seconds=0.2)


def main():
    with tempfile.TemporaryDirectory() as folder:
        files = write_certificate(Path(folder))
        with running_server("--device", "cpu", *tls_flags(files)) as secure, running_server("--device", "cpu") as plain:
            clients = Client(secure.url, verify=files[0]), Client(plain.url)
            rows = [
                {"size": size, "seconds": measure(random_array("float32", (count, 4096)), files, *clients)}
                for size, count in SIZES.items()
            ]
    print(*({way: round(each["median"] * 1e3, 3) for way, each in row["seconds"].items()} for row in rows), sep="\n")
    save("tls", {"sizes": rows})


if __name__ == "__main__":
    main()
