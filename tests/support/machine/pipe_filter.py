"""A script that starts a real Chromium and relays its pipe, as if the browser lacked some CDP methods and events.

Usage: pipe_filter.py NAME,NAME... BROWSER [ARGUMENT...]. It runs as the browser's user, so it imports nothing of ours.
"""

import json
import os
import socket
import subprocess
import sys
import threading

COMMANDS, RESPONSES = 3, 4


def read_messages(descriptor):
    rest = b""
    while data := os.read(descriptor, 65536):
        *messages, rest = (rest + data).split(b"\0")
        yield from map(json.loads, messages)


def main(names, *command):
    hidden, lock = names.split(","), threading.Lock()
    ours, theirs = socket.socketpair()
    with theirs:
        subprocess.Popen(["/bin/sh", "-c", 'exec "$@" 3<&0 4>&0 </dev/null', "sh", *command], stdin=theirs)

    def write(descriptor, message):
        with lock, open(descriptor, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(message).encode() + b"\0")

    def relay_commands():
        for message in read_messages(COMMANDS):
            if message["method"] in hidden:
                error = {"code": -32601, "message": f"'{message['method']}' wasn't found"}
                write(
                    RESPONSES, {key: message[key] for key in ("id", "sessionId") if key in message} | {"error": error}
                )
            else:
                ours.sendall(json.dumps(message).encode() + b"\0")
        ours.shutdown(socket.SHUT_WR)

    threading.Thread(target=relay_commands, daemon=True).start()
    for message in read_messages(ours.fileno()):
        if message.get("method") not in hidden:
            write(RESPONSES, message)


if __name__ == "__main__":
    main(*sys.argv[1:])
