"""The child process of `reader.read_certificate`."""

import pickle
import resource
import signal
import sys
from contextlib import suppress

from apps.core.errors import Refusal
from apps.identities.certificate_files.checks import parse_certificate
from apps.identities.certificate_files.reader import MAX_CPU_S, MAX_MEMORY_BYTES, ParsedCertificate, TooCostly


def main() -> None:
    # SIGPROF ends the process even inside OpenSSL. Unlike RLIMIT_CPU's signal, it writes no core dump with the key.
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
    with suppress(ValueError):  # macOS may refuse this limit
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    result: ParsedCertificate | Refusal
    try:
        result = parse_certificate(*pickle.load(sys.stdin.buffer))
    except Refusal as refusal:
        result = refusal
    except MemoryError:
        result = TooCostly()
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    main()
