"""Inject seeded random faults into a fleet of two hosts under load, and check the invariants after each."""

import contextlib
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass

import psutil

from apps.jobs.lifecycle.leases import DURATION
from tests.faults import disk, invariants, leftovers, record, victims
from tests.faults.producer import POLICY, Producer
from tests.faults.shop import Shop
from tests.support.fleet import Fleet

HOSTS = ("a", "b")
_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
KINDS = [
    *((how, what) for what in (*victims.ROLES, "agent", "web", "host") for how in _SIGNALS),
    ("restart", "database"),
    ("partition", "host"),
    ("fill", "disk"),
]
PATIENCE_S = 120
_ROUND = 40
"""Faults overlap. After this many the load stops, and the fleet must come to rest with nothing left over."""


@dataclass(frozen=True)
class Fault:
    how: str
    what: str
    hosts: list[str]
    """In the order in which they are tried."""
    lasts_s: float
    """The time until the repair that an init system or an operator would make."""
    then_s: float


def plan(seed, count, kinds, apart_s=1):
    """Each kind once, if the count allows, and the rest at random."""
    rng = random.Random(seed)
    chosen = [*rng.sample(kinds, len(kinds)), *rng.choices(kinds, k=count)][:count]
    rng.shuffle(chosen)
    past_the_term = DURATION.total_seconds() + 3
    return [
        Fault(
            *kind,
            hosts=rng.sample(HOSTS, len(HOSTS)),
            lasts_s=rng.uniform(0, 4) + (past_the_term if rng.random() < 0.3 else 0.5),
            then_s=rng.uniform(0.5, 1.5) * apart_s,
        )
        for kind in chosen
    ]


@contextlib.contextmanager
def fleet_in_a_storm(seed):
    with contextlib.ExitStack() as stack:
        try:
            small_disk, left_out = stack.enter_context(disk.small_disk()), ""
        except disk.CannotMount as reason:
            small_disk, left_out = None, str(reason)
        shop, fleet = stack.enter_context(Shop()), stack.enter_context(Fleet())
        for name in HOSTS:
            fleet.workers[name] = fleet.machine({"LOADLINE_DATA": str(small_disk / name)} if small_disk else {})
            fleet.start_worker(name)
        fleet.cli("apply", "-", input=POLICY % shop.address)
        fleet.wait_ready(*HOSTS)
        yield Storm(fleet, shop, seed, small_disk, left_out)


class Storm:
    def __init__(self, fleet, shop, seed, small_disk, left_out):
        self.left_out = left_out
        """Why no disk is filled, if none is."""
        self.kinds = [kind for kind in KINDS if small_disk or kind != ("fill", "disk")]
        self.done = Counter()
        self.producer = Producer(fleet.api, shop, seed)
        self._fleet, self._shop, self._disk, self._random = fleet, shop, small_disk, random.Random(seed)
        self._down = {}
        """For "web" or a host, when to repair it and how."""
        self._opened = set()
        self._driver_faults = []
        self._disturbed_at = 0
        """The time of the latest fault or repair."""

    def inject(self, faults):
        for first in range(0, len(faults), _ROUND):
            with self.producer.running(longest_s=_ROUND * 30):
                try:
                    for fault in faults[first : first + _ROUND]:
                        self._inject_and_check(fault)
                    self._wait_for("the last mending", lambda: not self._down)
                finally:  # or the producer would wait for web
                    self._repair(everything=True)
            self._come_to_rest()

    def record(self):
        return record.read(self._fleet.front, self.producer.sent, self._shop.requests, self._driver_faults)

    def _inject_and_check(self, fault):
        where = self._wait_for(f"a victim for {fault}", lambda: self._strike(fault))
        self._disturbed_at = time.time()
        self.done[fault.how, fault.what] += 1
        print(f"{time.strftime('%X')} fault {self.done.total()}: {fault.how} {fault.what}, {where}", flush=True)
        calm_until = time.monotonic() + fault.then_s
        self._wait_for("the next fault's time", lambda: time.monotonic() > calm_until)
        assert not (broken := invariants.broken(self.record())), broken
        assert not (left := list(leftovers.of_closed_groups(self._fleet))), left

    def _wait_for(self, what, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            assert time.monotonic() < deadline, f"waited {PATIENCE_S} s for {what}"
            self._repair()
            time.sleep(0.2)
        return value

    def _repair(self, everything=False):
        for name, (due, mend) in list(self._down.items()):
            if everything or time.monotonic() >= due:
                del self._down[name]
                mend()
                self._disturbed_at = time.time()
        for name in {"web", *HOSTS} - self._down.keys():
            assert everything or self._process(name).poll() is None, f"{name} has exited by itself"

    def _process(self, name):
        return self._fleet.web if name == "web" else self._fleet.workers[name].process

    def _strike(self, fault):
        """Inject the fault and return where, or None if it has no victim yet."""
        if fault.what == "database":
            self._fleet.restart_database()
            return "for all"
        if fault.what == "disk":
            return None if self._down else self._fill_disk()
        for name in ["web"] if fault.what == "web" else fault.hosts:
            if name in self._down:
                continue
            if fault.what == "driver":
                if where := self._strike_driver(name, _SIGNALS[fault.how]):
                    return where
            elif fault.what in victims.ROLES:
                if candidates := victims.find(self._fleet, name, fault.what):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        (victim := self._random.choice(candidates)).send_signal(_SIGNALS[fault.how])
                        return f"process {victim.pid} of {name}"
            # An agent is fair game while it starts, but a host with no work would prove little.
            elif fault.what != "host" or victims.find(self._fleet, name, "busy worker"):
                mend = self._take_down(name, fault)
                self._down[name] = time.monotonic() + fault.lasts_s, mend
                return f"{name} for {fault.lasts_s:.0f} s"
        return None

    def _strike_driver(self, host, signal_number):
        """Signal a driver that a job is using, and wait for the direct jobs beside it. Return None if there is none."""
        now = self.record()
        direct_jobs = {sent.job for sent in now.sent if sent.kind in record.DIRECT_KINDS}
        ids = {sent.key: sent.job for sent in now.sent}
        last_request_at = {ids.get(request.key): request.at for request in now.requests}
        # A lease whose page loaded after the latest fault has no other reason to fail.
        running = [
            lease
            for lease in now.leases
            if (lease.host, lease.ended) == (host, None)
            and self._disturbed_at < lease.started < last_request_at.get(lease.job, 0)
        ]
        for group in sorted({lease.group for lease in running if lease.job not in direct_jobs}):
            direct = [lease.id for lease in running if lease.group == group and lease.job in direct_jobs]
            if direct and (driver := victims.find_driver(self._fleet, group)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    driver.send_signal(signal_number)
                    direct = self._live_leases(direct)  # they may have ended meanwhile, and then prove nothing
                    self._driver_faults.append(record.DriverFault(group, direct))
                    self._wait_for("the direct jobs to end", lambda direct=direct: not self._live_leases(direct))
                    if direct:
                        return f"process {driver.pid} of {host}, beside the leases {direct}"
        return None

    def _live_leases(self, ids):
        rows = self._fleet.sql("SELECT id FROM jobs_lease WHERE id = ANY(%s) AND ended_at IS NULL", [ids])
        return [lease_id for (lease_id,) in rows]

    def _take_down(self, name, fault):
        """Take web or a host down, and return the function that repairs it."""
        fleet, process, machine = self._fleet, self._process(name), self._fleet.workers.get(name)
        if fault.how == "partition":
            machine.relay.partition()
            return machine.relay.heal
        send = machine.signal_all if fault.what == "host" else process.send_signal
        if fault.how == "freeze":
            send(signal.SIGSTOP)
            return lambda: send(signal.SIGCONT)
        if fault.what == "host":
            send(signal.SIGSTOP)  # first, so that no process has the time to react to another's death
            machine.power_off()
        process.kill()
        process.wait()
        return fleet.start_web if name == "web" else lambda: fleet.start_worker(name)

    def _fill_disk(self):
        answers = self.producer.answers

        def refusals():
            return sum(count for answer, count in list(answers.items()) if "short of disk" in str(answer))

        refused = refusals()
        with disk.filled(self._disk):
            self._wait_for("admission to stop", lambda: refusals() > refused)
            accepted = answers[202]
        self._wait_for("admission to come back", lambda: answers[202] > accepted)
        return "of both hosts"

    def _come_to_rest(self):
        deadline = time.monotonic() + PATIENCE_S
        while (left := self._left_over()) and time.monotonic() < deadline:
            self._repair()
            time.sleep(1)
        assert not left, "\n".join(map(str, left))
        artifacts = set(self._fleet.sql("SELECT job_id, name, bytes FROM jobs_artifact"))
        assert [
            fault for artifact in artifacts - self._opened for fault in leftovers.unreadable(self._fleet.api, *artifact)
        ] == []
        self._opened = artifacts
        print(f"{time.strftime('%X')} at rest, with nothing left over", flush=True)

    def _left_over(self):
        fleet, now = self._fleet, self.record()
        assert not (broken := invariants.broken(now)), broken
        unready = fleet.sql("SELECT name, state, shortage FROM fleet_host WHERE state <> 'ready' OR shortage <> ''")
        return [*invariants.broken(now, at_rest=True).items(), *unready] or [
            *leftovers.of_closed_groups(fleet),
            *leftovers.in_storage(fleet, fleet.stored_keys()),
            *leftovers.on_machine(fleet.front, fleet.web),
            *(
                leftover
                for machine in fleet.workers.values()
                for leftover in leftovers.on_machine(machine, machine.process)
            ),
        ]
