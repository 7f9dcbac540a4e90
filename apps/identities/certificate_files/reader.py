"""Read a client certificate's files in a child process.

A file sets the cost of its own decryption, such as an iteration count, and a PKCS #12 file can hide that number inside
its encrypted part. So the cost cannot be checked beforehand, and the child's CPU time and memory are limited instead.
"""

import os
import pickle
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import datetime

from apps.core.errors import Invalid, Refusal, TooLarge
from apps.core.units import MB

MAX_FILE_BYTES = MB
MAX_CPU_S = 3
MAX_MEMORY_BYTES = 512 * MB


class PassphraseRequired(Invalid):
    """The file is encrypted, and no passphrase was given."""


class TooCostly(TooLarge):
    def __init__(self, *_: object) -> None:
        super().__init__(
            f"Opening the key takes more than {MAX_CPU_S} s of CPU time or {MAX_MEMORY_BYTES // MB} MB of memory. "
            "Export it again with a lower iteration count.",
            "certificate",
        )


@dataclass(frozen=True)
class ParsedCertificate:
    chain_pem: str = field(repr=False)
    key_pem: str = field(repr=False)
    subject: str
    issuer: str
    fingerprint: str
    expires_at: datetime


def read_certificate(certificate: bytes, key: bytes | None = None, passphrase: str = "") -> ParsedCertificate:
    """Return the checked certificate with its chain and its decrypted key, or raise a Refusal that names the cause."""
    for name, data in (("certificate", certificate), ("key", key or b"")):
        if len(data) > MAX_FILE_BYTES:
            raise TooLarge(f"The file is larger than the limit of {MAX_FILE_BYTES // MB} MB.", name)
    child = subprocess.run(
        # -P and PYTHONPATH: a package named `apps` in the working folder must not be imported in place of ours.
        [sys.executable, "-P", "-m", __package__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        input=pickle.dumps((certificate, key, passphrase)),
        capture_output=True,
    )
    if child.returncode == -signal.SIGPROF:
        raise TooCostly
    if child.returncode:
        raise RuntimeError(f"Could not read the client certificate: {child.stderr.decode(errors='replace')}")
    result: ParsedCertificate | Refusal = pickle.loads(child.stdout)
    if isinstance(result, Refusal):
        raise result
    return result
