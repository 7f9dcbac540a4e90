"""Send deliveries by e-mail. The operator configures the mail server, so no route's rules apply to it."""

import smtplib
import socket
import ssl
import textwrap
import threading
import time
from contextlib import closing, suppress
from datetime import datetime
from email.message import EmailMessage
from typing import Any

from django.conf import settings

from apps.notifications.email_url import MailServer
from apps.notifications.models import Delivery
from apps.notifications.sending import console_links, retries
from apps.notifications.sending.retries import SendOutcome, SendResult

NO_SERVER = "LOADLINE_EMAIL_URL is not set on the machine that runs the lanes."
_MAX_SUBJECT_LENGTH = 150


class _DeadlineSMTP(smtplib.SMTP):
    def __init__(self, server: MailServer, deadline: float) -> None:
        timeout_s = max(0.001, deadline - time.monotonic())
        super().__init__(local_hostname=server.sender.partition("@")[2], timeout=timeout_s)
        self._host, self._is_tls, self._deadline = server.host, server.scheme == "smtps", deadline

    def _get_socket(self, host: str, port: int, timeout: float) -> socket.socket:
        plain = socket.create_connection((host, port), timeout)
        return ssl.create_default_context().wrap_socket(plain, server_hostname=host) if self._is_tls else plain

    def send(self, s: Any) -> None:
        if time.monotonic() >= self._deadline:  # a process that was frozen can get here before its timer fires
            raise TimeoutError
        super().send(s)

    def abort(self) -> None:
        with suppress(OSError):
            if sock := self.sock:
                sock.shutdown(socket.SHUT_RDWR)


def build_message(delivery: Delivery, sender: str, to: str) -> EmailMessage:
    payload = delivery.payload
    text = payload["text"]
    mail = EmailMessage()
    mail["From"], mail["To"] = f"Loadline <{sender}>", to
    # The email package would decode an RFC 2047 encoded word, which can contain a line break.
    mail["Subject"] = textwrap.shorten(f"[Loadline] {text}".replace("=?", "= ?"), _MAX_SUBJECT_LENGTH, placeholder="…")
    mail["Date"] = datetime.fromisoformat(payload["timestamp"])
    mail["Message-ID"] = f"<{delivery.message_id}@{sender.partition('@')[2]}>"
    mail["Auto-Submitted"] = "auto-generated"
    facts = {"Event": payload["type"], "At": payload["timestamp"], "By": payload["actor"]}
    facts["Link"] = console_links.get_console_url(delivery.kind, delivery.subject)
    lines = [text, "", *(f"{name}: {value}" for name, value in facts.items() if value)]
    mail.set_content("\n".join(lines), cte="quoted-printable")
    return mail


def send(delivery: Delivery, to: str, deadline: float) -> SendOutcome:
    server: MailServer | None = settings.MAIL_SERVER
    if server is None:
        return SendOutcome(SendResult.FAILED, NO_SERVER)
    with closing(_DeadlineSMTP(server, deadline)) as client:
        # The socket's timeout applies to each read, so it does not stop a server that responds slowly.
        timer = threading.Timer(deadline - time.monotonic(), client.abort)
        timer.start()
        try:
            _transmit(client, server, build_message(delivery, server.sender, to), to)
        except OSError as error:
            return retries.HUNG if time.monotonic() >= deadline else _classify_error(error, to)
        finally:
            timer.cancel()
    return SendOutcome(SendResult.DELIVERED)


def _transmit(client: _DeadlineSMTP, server: MailServer, mail: EmailMessage, to: str) -> None:
    client.connect(server.host, server.port)
    if server.starts_tls:
        client.starttls(context=ssl.create_default_context())
    if server.user:
        client.login(server.user, server.password)
    client.send_message(mail, server.sender, [to])
    with suppress(OSError):  # the server has already accepted the message
        client.quit()


def _classify_error(error: OSError, to: str) -> SendOutcome:
    is_permanent = False
    match error:
        case smtplib.SMTPRecipientsRefused():
            code = error.recipients[to][0]
            message, is_permanent = f"The mail server answered {code}.", code >= 500
        case smtplib.SMTPAuthenticationError():
            message = "The mail server did not accept the login of LOADLINE_EMAIL_URL."
        case smtplib.SMTPResponseException(smtp_code=code):
            message = f"The mail server answered {code}."
            is_permanent = code >= 500 and isinstance(error, smtplib.SMTPDataError)
        case smtplib.SMTPNotSupportedError():
            message = "The mail server does not offer STARTTLS, or takes no login."
        case ssl.SSLCertVerificationError():
            message = "The mail server's certificate is not trusted, or is not for its name."
        case _:
            message = f"The mail server could not be reached, or broke off ({type(error).__name__})."
    return SendOutcome(SendResult.REFUSED if is_permanent else SendResult.FAILED, message)
