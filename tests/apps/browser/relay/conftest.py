"""Fixtures that connect clients to the relay, each to a context of its own."""

import contextlib

import pytest
import websockets

from apps.browser.relay.client import ClientOptions, RelayClient
from apps.egress.gate import Gate
from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import DeviceProfile
from tests.apps.browser.relay.support import RawClient
from tests.apps.browser.support import build_lease


@pytest.fixture
async def new_context(chromium, site):
    """Return a function that opens a context with one page, behind a gate that allows only `site`."""
    async with contextlib.AsyncExitStack() as cleanup:

        async def new_context():
            gate = Gate(RouteRules(allow_private=(site.address,)))
            cleanup.push_async_callback(gate.close)
            gate.admit(build_lease())
            context = await chromium.browser.new_context(DeviceProfile(), gate.proxy_url)
            cleanup.push_async_callback(context.close)
            await context.new_page()
            return context

        yield new_context


@pytest.fixture
async def connect(chromium, new_context):
    """Return a function that connects a client to a context, by default a new one, and attaches it to the page."""
    clients = []

    async def connect(context=None, **options):
        relay_client = await RelayClient.create(context or await new_context(), ClientOptions(**options))
        url = await chromium.relay.create_url(relay_client)
        clients.append(client := RawClient(await websockets.connect(url, proxy=None, max_size=None), relay_client))
        client.page = (await client.call("Target.attachToTarget", targetId=client.target_id, flatten=True))["sessionId"]
        return client

    yield connect
    for client in clients:
        client.websocket.transport.abort()


@pytest.fixture
async def client(connect):
    return await connect()
