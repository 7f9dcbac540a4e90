from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser
from django.db import transaction

from apps.core.errors import ConfirmationRequired, Conflict, Invalid, Refusal, Unavailable
from apps.core.lookup import named
from apps.core.management.showing import ShowingCommand, numbered
from apps.core.terminal import Shown, fact, line
from apps.fleet import hosts
from apps.policies import access
from apps.policies.models import Release
from apps.rollouts import canaries, candidates, comparisons, copies, promotions, report, report_gate, standing, terminal
from apps.rollouts.intervals import Verdict
from apps.rollouts.management import arguments, following
from apps.rollouts.models import Canary, Comparison
from apps.rollouts.standing import Place, place_by_names
from apps.rollouts.threshold import Threshold

_THRESHOLD = ("failure_rise", "slowdown")


class Command(ShowingCommand):
    help = "Take a browser upgrade through comparison, canary and promotion. `release status NAME` guides you."

    def add_arguments(self, parser: CommandParser) -> None:
        arguments.add_to(parser)

    def act(self, actor: User, **options: Any) -> None:
        self.actor, self.options = actor, options
        if options["action"] == "compare":
            self.when_refused = {"verdict": None}
        access.require_role(actor)
        self.where = place_by_names(options.get("class"), options.get("region"))
        getattr(self, f"_{options['action'].replace('-', '_')}")()

    def _release(self) -> Release:
        return named(Release.objects.all(), self.options["name"])

    def _next(self, release: Release) -> Shown:
        """Once the classes that were named are on it, the others come next."""
        gate = report_gate.document(self.actor, release, *self.where)
        yield from terminal.next_step(gate if gate["next_step"] else report_gate.document(self.actor, release))

    def _list(self) -> None:
        found = report.of_releases(Release.objects.order_by("-pk"))
        self.show({"results": found}, terminal.releases(found))

    def _add(self) -> None:
        release = candidates.add(self.actor, self.options["name"], self.options["browser"], self.options["option"])
        following.wait_until_held(release)
        release.refresh_from_db()
        document = report.of_release(release)
        self.show(document, chain(terminal.release(document, following.lacking(release)), self._next(release)))

    def _status(self) -> None:
        release = self._release()
        gate = report_gate.document(self.actor, release, *self.where)
        heading = terminal.release(report.of_release(release), following.lacking(release))
        self.show(gate, chain(heading, *map(terminal.checklist, gate["checklists"]), terminal.next_step(gate)))

    def _compare(self) -> None:
        release, quick = self._release(), self.options["quick"]
        if not hosts.live().exists():
            raise Unavailable("No host is ready. Start `loadline up`, with the same LOADLINE_DATA.")
        proposal = comparisons.propose(self.actor, release, *self.where, quick=quick)
        for notice in (*proposal.notices, *(f"Skipping {it}. {why}" for it, why in proposal.skipped.items())):
            self.tell(notice)
        if not self.options["yes"]:
            self.ask("Start it?", "Nothing was compared.")
        started, skipped = comparisons.start(self.actor, release, *self.where, quick=quick, confirmed=True)
        try:
            self.tell("Comparing has begun. Ctrl-C cancels it.")
            following.follow(started, self.tell)
        except (KeyboardInterrupt, SystemExit):
            with transaction.atomic():  # or the end of one would give the next its turn
                for comparison in started:
                    with suppress(Conflict):  # it has ended by itself
                        comparisons.cancel(self.actor, comparison)
            self._show_compared(release, started, skipped)
            raise
        if (verdict := self._show_compared(release, started, skipped)) != Verdict.PASS:
            raise Refusal(f"The verdict on {release} is {verdict}.")

    def _show_compared(self, release: Release, started: list[Comparison], skipped: dict[Place, Refusal]) -> str:
        for comparison in started:
            comparison.refresh_from_db()
        document = report.compared(self.actor, started, skipped)
        self.tell("")
        self.show(document, chain(terminal.compared(document), self._next(release)))
        return str(document["verdict"])

    def _comparison(self) -> None:
        comparison = numbered(report.comparison_rows(), self.options["id"])
        if self.options["cancel"]:
            comparisons.cancel(self.actor, comparison)
        self._show_comparison(comparison)

    def _accept(self) -> None:
        comparison = numbered(report.comparison_rows(), self.options["id"])
        promotions.accept(self.actor, comparison, self.options["reason"])
        self._show_comparison(comparison)

    def _show_comparison(self, comparison: Comparison) -> None:
        if standing.places(comparison.workload_class, comparison.region):  # the class may have left the region
            self.where = comparison.workload_class, comparison.region
        document = report.of_comparison(self.actor, comparison)
        self.show(document, chain(terminal.comparison(document), self._next(comparison.release)))

    def _approve_profiles(self) -> None:
        release = self._release()
        document = report.profiles_approved(promotions.approve_profiles(self.actor, release, *self.where))
        self.show(document, chain(terminal.profiles_approved(document), self._next(release)))

    def _canary(self) -> None:
        release, options = self._release(), self.options
        if options["stop"]:
            outcome = self._stop_canaries(release)
        else:
            threshold = Threshold(**{it: options[it] for it in _THRESHOLD if options[it] is not None})
            how = {it: options[it] for it in ("groups", "for_evidence", "reason")}
            outcome = promotions.start_canaries(self.actor, release, *self.where, threshold=threshold, **how)
        document = report.canaries(outcome)
        self.show(document, chain(terminal.canaries(document), self._next(release)))

    def _stop_canaries(self, release: Release) -> promotions.Outcome[Canary]:
        for name in ("groups", "for_evidence", *_THRESHOLD):
            if self.options[name] is not None and self.options[name] is not False:
                raise Invalid("This is for starting a canary, so it does not go with --stop.", name)
        found = {Place(it.workload_class, it.region): it for it in canaries.running().filter(release=release)}
        if not (places := [it for it in standing.places(*self.where) if it in found]):
            raise Conflict(f"No canary of {release} is running{' there' if any(self.where) else ''}.")

        def stop(place: Place) -> Canary:
            canaries.stop(self.actor, found[place], self.options["reason"])
            return found[place]

        return promotions.for_each(places, stop)

    def _promote(self) -> None:
        release = self._release()
        promote = partial(promotions.promote, self.actor, release, *self.where, reason=self.options["reason"])
        try:
            outcome = promote(confirmed=self.options["yes"])
        except ConfirmationRequired as risk:
            self.tell(str(risk).removesuffix(" This needs confirmation."))
            self.ask("Promote it?", "Nothing was promoted.")
            outcome = promote(confirmed=True)
        except Refusal as refusal:
            if refusal.code in ("evidence_missing", "evidence_stale", "gate_blocked"):
                raise type(refusal)(f"{refusal} `loadline release status {release}` has the next step.") from None
            raise
        document = report.promoted(outcome)
        self.show(document, chain(terminal.promoted(document), self._next(release)))

    def _rollback(self) -> None:
        release = None if self.options["name"] is None else self._release()
        outcome = promotions.roll_back(self.actor, release, *self.where, reason=self.options["reason"])
        document = report.promoted(outcome)
        again = fact("Next, to try it again on new evidence", f"loadline release status {outcome.done[0].baseline}")
        self.show(document, [*terminal.promoted(document), again])

    def _discard(self) -> None:
        candidates.discard(self.actor, release := self._release(), self.options["reason"])
        told = line(f"The release “{release}” is retired, and raises no more reminders.")
        self.show(report.of_release(release), [told, fact("Next", "loadline release list")])

    def _prune(self) -> None:
        if (spare := copies.spare(self.actor)) and not self.options["yes"]:
            for it in spare:
                self.tell(f"{', '.join(it.releases)}: {it.bytes / 10**6:,.0f} MB in {it.folder}")
            self.tell("Any other data folder of this user shares these copies, and would lose them too.")
            self.ask("Remove them?", "Nothing was removed.")
        removed = copies.prune(self.actor, spare)
        names, freed = [name for it in removed for name in it.releases], sum(it.bytes for it in removed)
        told = f"Removed the browsers of {', '.join(names)}: {freed / 10**6:,.0f} MB."
        self.show({"releases": names, "bytes": freed}, [line(told if names else "This machine has no spare copy.")])
