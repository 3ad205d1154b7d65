"""The limit: blocking sockets that send each body back from a reused buffer."""

import mmap
import re
import socket
import sys
import threading
from contextlib import suppress


def serve(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    buffer = memoryview(mmap.mmap(-1, 32 << 20))
    with connection, suppress(OSError):
        while filled := connection.recv_into(buffer):
            head = bytes(buffer[: min(filled, 512)]).lower()
            start = head.index(b"\r\n\r\n") + 4
            stop = start + int(found[1] if (found := re.search(rb"\ncontent-length: (\d+)", head)) else 0)
            if filled < stop:
                connection.recv_into(buffer[filled:stop], 0, socket.MSG_WAITALL)
            connection.sendmsg([b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (stop - start), buffer[start:stop]])


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as listener:
        while True:
            threading.Thread(target=serve, args=listener.accept()[:1], daemon=True).start()
