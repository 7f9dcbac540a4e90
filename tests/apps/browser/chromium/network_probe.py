"""Runs jobs that try every way to the network, and prints what was sent as JSON. Its argument is the browser.

test_network_leaks.py runs it in a network namespace, where the kernel's counters are this program's alone.
"""

import asyncio
import json
import socket
import sys
import tempfile
from pathlib import Path

from apps.browser.chromium.launch import Chromium
from apps.egress.route_rules import RouteRules
from tests.apps.browser.support import build_spec, click, evaluate, result, run_spec, self_signed_site
from tests.support.servers.sites import Site

# No event says that a packet was not sent, so the page gives the browser a few seconds to send one.
TRY_EVERYTHING = """async ({udp, tcp}) => {
  const add = (tag, fields) => document.head.append(Object.assign(document.createElement(tag), fields));
  const turn = [`turn:${udp}`, `turn:${tcp}?transport=tcp`, "turns:turn.test:443"];
  const iceServers = [{urls: [`stun:${udp}`, "stun:stun.test"]}, {urls: turn, username: "u", credential: "p"}];
  const [caller, callee] = [new RTCPeerConnection({iceServers}), new RTCPeerConnection({iceServers})];
  caller.createDataChannel("");
  await caller.setLocalDescription();
  await callee.setRemoteDescription(caller.localDescription);
  await callee.setLocalDescription();
  await caller.setRemoteDescription(callee.localDescription);
  for (const peer of [`udp 1 ${udp}`, `tcp 1 ${tcp}`, "udp 1 peer.local:5000", "udp 1 peer.test:5000"]) {
    await caller.addIceCandidate({candidate: `candidate:1 1 ${peer.replace(":", " ")} typ host`, sdpMLineIndex: 0});
  }
  for (const rel of ["dns-prefetch", "preconnect", "prefetch", "prerender"]) {
    for (const host of ["hint.test", tcp]) add("link", {rel, href: `http://${host}/`});
  }
  const urls = [`http://${tcp}/`];
  add("script", {type: "speculationrules", textContent: JSON.stringify({prefetch: [{urls}], prerender: [{urls}]})});
  navigator.sendBeacon(urls[0]);
  Promise.allSettled([
    new WebTransport(`https://${udp}/`).ready,
    new WebTransport("https://quic.test/").ready,
    new PresentationRequest(["cast:CC1AD845", "https://screen.test/"]).getAvailability(),
  ]);
  await new Promise(done => setTimeout(done, 3000));
}"""
FORM = "<form method=post action=/sent><input name=email><input name=address><input type=password><button>Go</button>"


def datagrams_sent():
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines() if line[:4] == "Udp:")
    ipv6 = dict(line.split() for line in Path("/proc/net/snmp6").read_text().splitlines()) if socket.has_ipv6 else {}
    return int(values[names.index("OutDatagrams")]) + int(ipv6.get("Udp6OutDatagrams", 0))


async def probe(chromium, folder):
    with (
        Site() as site,
        Site() as other,
        self_signed_site(folder) as insecure,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        # With an `allow` list the gate refuses other names without a look-up, so any datagram is the browser's.
        route = RouteRules(allow=("listed.test",), allow_private=(site.address, insecure.address))
        arg = {"udp": f"127.0.0.1:{udp.getsockname()[1]}", "tcp": other.address}
        site.add("/sent", "Thanks")
        specs = [
            build_spec(site, route=route, url=site.add("/", FORM), steps=[evaluate(TRY_EVERYTHING, arg=arg)]),
            build_spec(site, route=route, url=site.url(), steps=[click("button")]),
            build_spec(site, route=route, url=f"https://{insecure.address}/", output="screenshot"),
        ]
        tried, form, certificate = [await run_spec(chromium, spec) for spec in specs]
        result(tried), result(form)
        denied = [notice.message.split()[0] for notice in tried.warnings if notice.code == "denied"]
        return {
            "datagrams": datagrams_sent(),
            "connections": other.connections,
            "denied": sorted(address.rpartition(":")[0] for address in denied),
            "form": form.traffic.denied,
            "certificate": [certificate.failure.code, certificate.traffic.denied],
        }


async def main(executable, *options):
    with tempfile.TemporaryDirectory(prefix="ll-test-") as folder:
        chromium = await Chromium.launch(Path(executable), Path(folder), options)
        try:
            print(json.dumps(await probe(chromium, Path(folder))))
        finally:
            await chromium.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
