"""moto's S3 as a program. It prints its port, and denies the requests that the file it is given describes."""

import logging
import os
import re
import sys
import threading
from pathlib import Path

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug import Response
from werkzeug.serving import make_server

DENIED = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


def main(denials):
    s3 = create_backend_app("s3")

    def application(environ, start_response):
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        refuses = any(re.match(pattern, request) for pattern in denials.read_text().splitlines())
        return (Response(DENIED, 403) if refuses else s3)(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    print(server.server_port, flush=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()  # so it ends with the test that started it, however that ends
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
