"""`python -I -S client.py SOCKET COMMAND...` has the fork server run the Python COMMAND.

Ray starts this in place of a worker. It imports little, and lives as long as the forked process.
"""

import marshal
import os
import socket
import sys


def _main(socket_path: str, *command: str) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(socket_path)
        except OSError:  # the server has exited
            os.execv(command[0], command)
        socket.send_fds(connection, [b"f"], [0, 1, 2])
        connection.sendall(marshal.dumps((command, dict(os.environ), os.getcwd())))
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
