"""Sends back what it is sent, over blocking `ssl` sockets: CERTIFICATE KEY PORT BYTES."""

import socket
import ssl
import sys


def receive(connection, view):
    while view:
        if not (count := connection.recv_into(view)):
            raise SystemExit
        view = view[count:]


if __name__ == "__main__":
    certificate, key, port, size = sys.argv[1:]
    context, buffer = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), memoryview(bytearray(int(size)))
    context.load_cert_chain(certificate, key)
    with socket.create_server(("127.0.0.1", int(port))) as listener:
        print("listening", flush=True)
        connection = context.wrap_socket(listener.accept()[0], server_side=True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while True:
        receive(connection, buffer)
        connection.sendall(buffer)
