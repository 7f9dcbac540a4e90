"""moto's S3 as a program. It prints its port, and refuses writes while the file that it is given exists."""

import logging
import os
import sys
import threading
from pathlib import Path

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug import Response
from werkzeug.serving import make_server

DENIED = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


def main(read_only):
    s3 = create_backend_app("s3")

    def application(environ, start_response):
        refuses = environ["REQUEST_METHOD"] not in ("GET", "HEAD") and read_only.exists()
        return (Response(DENIED, 403) if refuses else s3)(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    print(server.server_port, flush=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()  # so it ends with the test that started it, however that ends
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
