"""The API and the console as ASGI applications. Their views are synchronous, and run in bounded thread pools."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, TypeVar

from django import db
from django.core.exceptions import RequestAborted
from django.core.handlers.asgi import ASGIHandler, ASGIRequest
from django.core.handlers.exception import response_for_exception
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.template.response import SimpleTemplateResponse
from django.urls import set_urlconf
from django.utils.log import log_response
from rest_framework.exceptions import APIException
from rest_framework.request import Request

from apps.api import problems, submissions
from apps.api.authentication import BearerAuthentication, HasRole
from apps.api.deferred_response import DeferredResponse
from apps.console.live import sessions
from apps.core.errors import Forbidden, Invalid, Refusal, Unavailable
from apps.core.units import MB
from apps.jobs.artifacts import downloads
from controlplane.web import response_limits, routing, thread_pools
from controlplane.web.connection_limits import LIMITS
from controlplane.web.memory import releaser
from controlplane.web.request_body import LARGE_BYTES, Message, Receive, RequestBody, Send
from controlplane.web.semaphores import Semaphore

API_URLS = "apps.api.urls"

T = TypeVar("T")

requests_in_progress = Semaphore(LIMITS.requests, f"The server is handling its limit of {LIMITS.requests} requests.")
_WAITING_FULL = f"The server has its limit of {LIMITS.waiting_requests} requests that wait for a job."
_waiting = Semaphore(LIMITS.waiting_requests, _WAITING_FULL)
# Parsing, validating and storing a body takes several times its size.
_large_bodies = Semaphore(50 * MB, "The server is busy with other large requests.")
# These need no credentials, so they get no share of the limits on other responses.
_public_files = Semaphore(32, "The server is sending its limit of static files.")


class _Handler(ASGIHandler):
    chunk_size = downloads.MAX_UNSTREAMED_BYTES

    def authenticate(self, request: HttpRequest) -> None:
        """Raise an error unless the request is from a user who may send a large body. This runs in a thread."""
        raise NotImplementedError

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        with suppress(RequestAborted), closing(RequestBody(scope, receive)) as body, ExitStack() as permits:
            try:
                response = await self._respond(scope, body, receive, permits)
            except (Refusal, APIException, Http404, db.OperationalError, db.InterfaceError) as error:
                body.close()
                permits.close()
                await self._refuse(error, body, send)
            else:
                await self._send(response, receive, send)

    async def _respond(
        self, scope: Message, body: RequestBody, receive: Receive, permits: ExitStack
    ) -> HttpResponseBase:
        request, _ = self.create_request(scope, body.file)
        if request is None:
            raise Invalid("The query string is not valid UTF-8.")
        pool = routing.get_thread_pool(request)
        await body.receive(partial(thread_pools.API.run, partial(self.authenticate, request)))

        if refusal := submissions.get_cached_refusal(request, body.size):
            return refusal
        # Before the view runs, so that a request that is refused has submitted no job.
        if pool is not thread_pools.PROBES:
            permits.enter_context(requests_in_progress.acquire_or_refuse())
        if routing.may_wait(request):
            permits.enter_context(_waiting.acquire_or_refuse())

        run_view = partial(self._run_view, request, pool, body.size)
        if pool is thread_pools.PUBLIC_FILES:
            permits.enter_context(await _public_files.acquire())
            return await run_view()
        response = await response_limits.build_within_limits(run_view, permits, can_repeat=request.method == "GET")
        body.close()
        if isinstance(response, DeferredResponse):
            return await _wait_for_job(response, request, receive, permits)
        return response

    async def _run_view(self, request: HttpRequest, pool: thread_pools.ThreadPool, body_size: int) -> HttpResponseBase:
        view = partial(self.get_response, request)
        if routing.loads_stored_input(request):
            body_size = _large_bodies.capacity
        if body_size <= LARGE_BYTES:
            return await _run_shielded(pool, view)
        # Closing the request deletes the temporary files of a form's uploads.
        with await _large_bodies.acquire(body_size), closing(request):
            return await _run_shielded(thread_pools.LARGE_REQUESTS, partial(_run_and_release_memory, view))

    async def _send(self, response: HttpResponseBase, receive: Receive, send: Send) -> None:
        response.headers.setdefault("X-Content-Type-Options", "nosniff")
        sending = self.send_response(response, response_limits.with_drain(send))
        try:
            await (_cancel_on_disconnect(sending, receive) if response.streaming else sending)
        finally:
            response_limits.discard(response)

    async def _refuse(self, error: Exception, body: RequestBody, send: Send) -> None:
        """Send the error as a problem document, and close the connection once the client has stopped sending."""

        async def send_without_ending(message: Any) -> None:
            await send(message | {"more_body": True})

        response = problems.handle_exception(error)
        assert response
        response["Connection"], response["Content-Length"] = "close", len(response.content)
        await self.send_response(response, send_without_ending)
        await body.discard_rest()
        await send({"type": "http.response.body"})


class ConsoleHandler(_Handler):
    """Runs the middleware and the view in one thread. Django's own handler would start a thread for each request."""

    def load_middleware(self, is_async: bool = False) -> None:
        super().load_middleware(is_async=False)

    def authenticate(self, request: HttpRequest) -> None:
        if not sessions.get_login(request):
            raise Forbidden("You are not signed in. Sign in, and send the form again.")


class _ApiRequest(ASGIRequest):
    urlconf = API_URLS

    def __init__(self, scope: Any, body_file: Any) -> None:
        super().__init__(scope, body_file)
        self._body_file = body_file

    @property
    def body(self) -> bytes:
        """Read the body each time. Django would keep it in memory for as long as the request waits for its job."""
        self._body_file.seek(0)
        content: bytes = self._body_file.read()
        self._body_file.seek(0)
        return content

    def close(self) -> None:
        """Leave the body's file open. The handler closes it, and may run the view a second time."""


class ApiHandler(_Handler):
    """Runs no middleware, since the API has no sessions."""

    request_class = _ApiRequest

    def load_middleware(self, is_async: bool = False) -> None:
        """Load none."""

    def get_response(self, request: HttpRequest) -> HttpResponseBase:
        response: HttpResponse
        try:
            match = self.resolve_request(request)
            response = match.func(request, *match.args, **match.kwargs)
            if isinstance(response, SimpleTemplateResponse):  # as every DRF Response is
                response.render()
        except Exception as error:
            response = response_for_exception(request, error)
        if response.status_code >= 400:
            log_response("%s: %s", response.reason_phrase, request.path, response=response, request=request)
        return response

    def authenticate(self, request: HttpRequest) -> None:
        if not HasRole().has_permission(Request(request, authenticators=[BearerAuthentication()]), None):
            raise Forbidden(HasRole.message)


def _run_and_release_memory(view: Callable[[], HttpResponseBase]) -> HttpResponseBase:
    with closing(db.connection):
        response = view()
    releaser.release_if_changed()
    return response


async def _run_shielded(pool: thread_pools.ThreadPool, view: Callable[[], HttpResponseBase]) -> HttpResponseBase:
    """Run the view. If the request is cancelled meanwhile, a job that the view submits is still abandoned."""
    running = await pool.start(view)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        if isinstance(pending := await running, DeferredResponse):
            await _abandon(pending)
        raise


async def _wait_for_job(
    pending: DeferredResponse, request: HttpRequest, receive: Receive, permits: ExitStack
) -> HttpResponseBase:
    def build_response() -> HttpResponseBase:
        set_urlconf(API_URLS)  # where Django looks for names, and for the handler of 500
        try:
            return pending.respond()
        except Exception as error:
            return response_for_exception(request, error)

    async def wait_and_respond() -> HttpResponseBase:
        await pending.wait()
        pool = thread_pools.DOWNLOADS if routing.is_capture(request) else thread_pools.FINISHED_JOB_RESPONSES
        return await response_limits.build_within_limits(partial(pool.run, build_response), permits, can_repeat=True)

    try:
        return await _cancel_on_disconnect(wait_and_respond(), receive)
    except Unavailable as refusal:
        pending.abandon_later()
        return pending.refusal_response(refusal)
    except (asyncio.CancelledError, RequestAborted):
        await _abandon(pending)
        raise


async def _abandon(pending: DeferredResponse) -> None:
    try:
        await thread_pools.FINISHED_JOB_RESPONSES.run(pending.abandon)
    except Unavailable:
        pending.abandon_later()


async def _cancel_on_disconnect(work: Awaitable[T], receive: Callable[[], Awaitable[Any]]) -> T:
    """Await `work`, and raise RequestAborted if the client disconnects first. The body must have been read."""
    task = asyncio.current_task()
    assert task

    async def listen() -> None:
        await receive()
        task.cancel()

    listening = asyncio.create_task(listen())
    try:
        return await work
    except asyncio.CancelledError:
        if listening.done() and not task.uncancel():
            raise RequestAborted from None
        raise
    finally:
        listening.cancel()
