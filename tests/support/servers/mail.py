"""A mail server on loopback."""

import email
import email.policy

from aiosmtpd.controller import Controller

from tests.support.system import free_port


class Mailbox:
    def __init__(self, **options):
        self.messages = []
        self.recipients = []
        self.answer = "250 OK"
        self._controller = Controller(self, hostname="127.0.0.1", port=free_port(), ready_timeout=60, **options)
        self.url = f"smtp://127.0.0.1:{self._controller.port}?from=loadline@ops.example"

    def __enter__(self):
        self._controller.start()
        return self

    def __exit__(self, *exc):
        self._controller.stop()

    async def handle_DATA(self, server, session, envelope):
        self.recipients += envelope.rcpt_tos
        self.messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return self.answer
