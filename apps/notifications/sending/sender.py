"""Make one attempt to send a delivery, by webhook, Slack or e-mail."""

import asyncio
import json
import logging
import re
import ssl
import time
import traceback
from base64 import b64encode
from contextlib import suppress
from functools import lru_cache
from typing import Any

import httpx
from django import db
from django.utils import timezone

from apps.core.encryption import CannotDecrypt
from apps.core.failures import ErrorKind
from apps.core.local_lease import LocalLease
from apps.egress.gate import Gate
from apps.egress.route_rules import RouteRules
from apps.egress.tls.contexts import add_trusted_cas
from apps.jobs.models import Job
from apps.notifications import access_expiry
from apps.notifications.models import Channel, Delivery, FailureReason
from apps.notifications.sending import console_links, retries, signing, smtp
from apps.notifications.sending.retries import SendOutcome, SendResult
from apps.policies.models import ClassRoute

logger = logging.getLogger(__name__)

_MAX_RESPONSE_BYTES = 64 * 1024
_RESPONSE_BODY_TIMEOUT_S = 1


def send_delivery(delivery: Delivery, deadline: float) -> SendOutcome:
    """Send the delivery. Nothing is sent after the monotonic `deadline`, even if the process was frozen."""
    try:
        return _send(delivery, deadline)
    except CannotDecrypt as error:
        return SendOutcome(SendResult.FAILED, str(error))
    except db.Error:
        raise
    except Exception as error:
        # Omit the exception's message, which may quote the URL.
        where = "".join(traceback.format_tb(error.__traceback__))
        logger.error("%s could not be sent: %s\n%s", delivery, type(error).__name__, where)
        return SendOutcome(SendResult.REJECTED, f"Loadline could not send it ({type(error).__name__}).")


def _send(delivery: Delivery, deadline: float) -> SendOutcome:
    subscription = delivery.receiver.subscription
    owner: signing.SecretOwner
    if subscription is None:
        job = Job.objects.only("workload_class", "region", "submitter").get(pk=str(delivery.job_id))
        class_routes = ClassRoute.objects.filter(workload_class=job.workload_class_id, region=job.region_id)
        if (class_route := class_routes.select_related("route").first()) is None:
            return SendOutcome(SendResult.DENIED, "The job's class no longer has a route in its region.")
        route, url, owner = class_route.route, delivery.url, signing.get_or_create_submitter_secret(job.submitter_id)
    elif access_expiry.is_for_expired_person(subscription):
        return SendOutcome(SendResult.FAILED, f"{FailureReason.ACCESS_EXPIRED.label}.")
    elif subscription.channel == Channel.EMAIL:
        return smtp.send(delivery, subscription.address, deadline)
    else:
        route, url, owner = subscription.route, subscription.url(), subscription

    is_slack = subscription is not None and subscription.channel == Channel.SLACK
    payload = delivery.payload | {"url": console_links.get_console_url(delivery.kind, delivery.subject)}
    body = json.dumps(build_slack_payload(payload["text"], payload["url"]) if is_slack else payload).encode()
    headers = {}
    if not is_slack:
        headers = signing.build_headers(signing.get_active_secrets(owner), delivery.message_id, int(time.time()), body)
    return asyncio.run(post(route.rules(), url, headers, body, deadline, is_slack=is_slack))


def build_slack_payload(text: str, link: str | None = None) -> dict[str, Any]:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # Mattermost and Discord treat a bare @channel or @everyone as a mention.
    text = re.sub(r"(?<![^\W_])@", "@\N{WORD JOINER}", text)
    return {"text": f"{text} {link}" if link else text, "mrkdwn": False, "unfurl_links": False}


@lru_cache(maxsize=16)
def _get_ssl_context(trusted_cas: str) -> ssl.SSLContext:
    context = httpx.create_ssl_context()
    add_trusted_cas(context, trusted_cas)
    return context


async def post(
    rules: RouteRules, url: str, headers: dict[str, str], body: bytes, deadline: float, *, is_slack: bool = False
) -> SendOutcome:
    target = httpx.URL(url)
    headers = headers | {"Content-Type": "application/json", "User-Agent": "Loadline", "Connection": "close"}
    if target.userinfo:
        headers["Authorization"] = "Basic " + b64encode(f"{target.username}:{target.password}".encode()).decode()
    gate, lease = Gate(rules), LocalLease(deadline)
    gate.admit(lease)
    try:
        # A bare transport follows no redirect, reads no proxy variable, and logs no URL.
        ssl_context = _get_ssl_context(rules.trusted_cas)
        async with httpx.AsyncHTTPTransport(proxy=gate.proxy_url, verify=ssl_context) as transport:
            async with asyncio.timeout(deadline - time.monotonic()):
                request = httpx.Request("POST", target, headers=headers, content=body)
                response = await transport.handle_async_request(request)
            response_body = await _read_body(response)
        outcome = retries.classify_status(response.status_code, response.headers.get("Retry-After", ""), timezone.now())
        return retries.with_slack_error(outcome, response_body) if is_slack else outcome
    except Exception as error:  # httpx also lets through the exceptions of the libraries that it uses
        if lease.lapsed or isinstance(error, TimeoutError):
            return retries.HUNG
        if failure := gate.get_failure(url):
            result = SendResult.DENIED if failure.kind == ErrorKind.POLICY else SendResult.FAILED
            return SendOutcome(result, failure.message)
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            advice = f"For a private authority, set `trusted_cas` of route '{rules.name}'."
            message = f"The receiver's certificate is not trusted, or is not for its name. {advice}"
            return SendOutcome(SendResult.FAILED, message)
        message = f"The receiver broke off, or does not speak HTTP ({type(error).__name__})."
        return SendOutcome(SendResult.FAILED, message)
    finally:
        await gate.close()


async def _read_body(response: httpx.Response) -> bytes:
    """Return as much of the response body as arrives within the limits on time and size."""
    body = bytearray()
    with suppress(TimeoutError, httpx.HTTPError, OSError):
        async with asyncio.timeout(_RESPONSE_BODY_TIMEOUT_S):
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > _MAX_RESPONSE_BYTES:
                    break
    return bytes(body)
