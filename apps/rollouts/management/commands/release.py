from contextlib import suppress
from functools import partial
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser
from django.db import transaction

from apps.core.db.name_lookup import get_by_name
from apps.core.errors import ConfirmationRequired, Conflict, Invalid, Refusal, Unavailable
from apps.core.management.output import ReportCommand, add_subcommand, get_by_id
from apps.core.rendering.terminal import TerminalOutput, fact, line
from apps.fleet import hosts
from apps.policies import permissions
from apps.policies.models import Release
from apps.rollouts import gate_schemas, schemas, sections
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.evidence import Verdict
from apps.rollouts.management import polling
from apps.rollouts.models import Canary, Comparison, Threshold
from apps.rollouts.promotion import canaries
from apps.rollouts.promotion import services as promotion_services
from apps.rollouts.promotion.rollback import roll_back
from apps.rollouts.releases import active_release, candidates, local_builds
from apps.rollouts.releases.active_release import ClassRegion, get_class_and_region

_THRESHOLD_OPTIONS = ("failure_rise", "slowdown")


class Command(ReportCommand):
    help = "Take a browser upgrade through comparison, canary and promotion. `release status NAME` guides you."

    def add_arguments(self, parser: CommandParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        add_subcommand(actions, "list", "every release, and the classes that are on it")
        add = add_subcommand(actions, "add", "register a candidate, and keep a copy of its browser on this machine")
        status = add_subcommand(actions, "status", "each class's checklist, and the next command")
        compare = add_subcommand(actions, "compare", "run it against the active release; Ctrl-C cancels")
        comparison = add_subcommand(actions, "comparison", "show or cancel one comparison")
        accept = add_subcommand(actions, "accept", "take a measured regression, as the class's owner")
        profiles = add_subcommand(actions, "approve-profiles", "approve on it the profiles that are in use")
        canary = add_subcommand(actions, "canary", "give it a few groups beside the active release")
        promote = add_subcommand(actions, "promote", "make it active for each class whose gate passes")
        rollback = add_subcommand(actions, "rollback", "restore the release before it, with its limits")
        discard = add_subcommand(actions, "discard", "end a candidate's reminders")
        prune = add_subcommand(actions, "prune", "remove this machine's copies of browsers that are out of use")

        for action in (add, status, compare, profiles, canary, promote, discard):
            action.add_argument("name", metavar="NAME")
        rollback.add_argument("name", nargs="?", metavar="NAME", help="by default, the release that was promoted last")
        for action in (comparison, accept):
            action.add_argument("id", type=int, metavar="COMPARISON")
        for action in (status, compare, profiles, canary, promote, rollback):
            action.add_argument("--class", metavar="NAME", help="by default, every class")
            action.add_argument("--region", metavar="NAME", help="by default, every region")
        for action in (canary, promote, rollback, discard):
            action.add_argument("--reason", default="", help="why, for the record")
        accept.add_argument("--reason", default="", help="why the regression is worth it; it is required")

        add.add_argument("browser", metavar="BROWSER_PATH", help="a Chrome or Chromium executable")
        option_help = "launch it with this, as in --option=--disable-gpu; repeat it for more"
        add.add_argument("--option", action="append", default=[], metavar="FLAG", help=option_help)
        compare.add_argument("--quick", action="store_true", help="take 2 minutes at most for each comparison")
        compare.add_argument("--yes", action="store_true", help="start without asking")
        comparison.add_argument("--cancel", action="store_true", help="stop it, and return its host to service")
        promote.add_argument("--yes", action="store_true", help="also if fewer hosts hold it than serve now")
        prune.add_argument("--yes", action="store_true", help="remove them without asking")

        canary.add_argument(
            "--groups", type=int, metavar="N", help="one to a host; by default, one for each host shape"
        )
        canary.add_argument(
            "--for-evidence", action="store_true", help="as the owner, let live jobs stand in for trial jobs"
        )
        for option, summary in (
            ("--failure-rise", f"drain it if this much larger a share of jobs fails ({Threshold.failure_rise})"),
            ("--slowdown", f"drain it if p95 is this much longer ({Threshold.slowdown})"),
        ):
            canary.add_argument(option, type=float, metavar="SHARE", help=summary)
        canary.add_argument("--stop", action="store_true", help="end its canaries")

    def act(self, actor: User, **options: Any) -> None:
        self.actor, self.options = actor, options
        if options["action"] == "compare":
            self.error_defaults = {"verdict": None}
        permissions.require_role(actor)
        self.where = get_class_and_region(options.get("class"), options.get("region"))
        getattr(self, f"_{options['action'].replace('-', '_')}")()

    def _get_release(self) -> Release:
        return get_by_name(Release.objects.all(), self.options["name"])

    def _print_with_next_step(self, document: dict[str, Any], output: TerminalOutput, release: Release) -> None:
        """Print a result, then the next step: for the named classes, or for all once those are on the release."""
        if self.as_json:
            self.print_report(document, [])
            return
        gate = gate_schemas.serialize_gate(self.actor, release, *self.where)
        if not gate["next_step"]:
            gate = gate_schemas.serialize_gate(self.actor, release)
        self.print_report(document, [*output, *sections.format_next_step(gate)])

    def _list(self) -> None:
        releases = schemas.serialize_releases(Release.objects.order_by("-pk"))
        self.print_report({"results": releases}, sections.format_releases(releases))

    def _add(self) -> None:
        release = candidates.add(self.actor, self.options["name"], self.options["browser"], self.options["option"])
        polling.wait_for_hosts(release)
        release.refresh_from_db()
        document = schemas.serialize_release(release)
        output = sections.format_release(document, polling.get_hosts_without(release))
        self._print_with_next_step(document, output, release)

    def _status(self) -> None:
        release = self._get_release()
        gate = gate_schemas.serialize_gate(self.actor, release, *self.where)
        heading = sections.format_release(schemas.serialize_release(release), polling.get_hosts_without(release))
        checklists = [row for checklist in gate["checklists"] for row in sections.format_checklist(checklist)]
        self.print_report(gate, [*heading, *checklists, *sections.format_next_step(gate)])

    def _compare(self) -> None:
        release, quick = self._get_release(), self.options["quick"]
        if not hosts.live().exists():
            raise Unavailable("No host is ready. Start `loadline up`, with the same LOADLINE_DATA.")
        proposal = comparison_services.propose(self.actor, release, *self.where, quick=quick)
        for notice in (*proposal.notices, *(f"Skipping {scope}. {why}" for scope, why in proposal.skipped.items())):
            self.write_status(notice)
        if not self.options["yes"]:
            self.confirm("Start it?", "Nothing was compared.")
        started, skipped = comparison_services.start(self.actor, release, *self.where, quick=quick, confirmed=True)
        try:
            self.write_status("Comparing has begun. Ctrl-C cancels it.")
            polling.wait_for_comparisons(started, self.write_status)
        except (KeyboardInterrupt, SystemExit):
            with transaction.atomic():  # otherwise cancelling one would start the next
                for comparison in started:
                    with suppress(Conflict):  # it has already ended
                        comparison_services.cancel(self.actor, comparison)
            self._show_compared(release, started, skipped)
            raise
        if (verdict := self._show_compared(release, started, skipped)) != Verdict.PASS:
            raise Refusal(f"The verdict on {release} is {verdict}.")

    def _show_compared(self, release: Release, started: list[Comparison], skipped: dict[ClassRegion, Refusal]) -> str:
        for comparison in started:
            comparison.refresh_from_db()
        document = schemas.serialize_comparison_results(self.actor, started, skipped)
        self.write_status("")
        self._print_with_next_step(document, sections.format_comparison_results(document), release)
        return str(document["verdict"])

    def _comparison(self) -> None:
        comparison = get_by_id(schemas.get_comparisons(), self.options["id"])
        if self.options["cancel"]:
            comparison_services.cancel(self.actor, comparison)
        self._show_comparison(comparison)

    def _accept(self) -> None:
        comparison = get_by_id(schemas.get_comparisons(), self.options["id"])
        promotion_services.accept_regression(self.actor, comparison, self.options["reason"])
        self._show_comparison(comparison)

    def _show_comparison(self, comparison: Comparison) -> None:
        # The class may have left the region since.
        if active_release.get_class_regions(comparison.workload_class, comparison.region):
            self.where = comparison.workload_class, comparison.region
        document = schemas.serialize_comparison(self.actor, comparison)
        self._print_with_next_step(document, sections.format_comparison(document), comparison.release)

    def _approve_profiles(self) -> None:
        release = self._get_release()
        outcome = promotion_services.approve_profiles(self.actor, release, *self.where)
        document = schemas.serialize_profile_approvals(outcome)
        self._print_with_next_step(document, sections.format_profile_approvals(document), release)

    def _canary(self) -> None:
        release, options = self._get_release(), self.options
        if options["stop"]:
            outcome = self._stop_canaries(release)
        else:
            threshold = Threshold(**{name: options[name] for name in _THRESHOLD_OPTIONS if options[name] is not None})
            settings = {name: options[name] for name in ("groups", "for_evidence", "reason")}
            outcome = promotion_services.start_canaries(
                self.actor, release, *self.where, threshold=threshold, **settings
            )
        document = schemas.serialize_canary_results(outcome)
        self._print_with_next_step(document, sections.format_canaries(document), release)

    def _stop_canaries(self, release: Release) -> promotion_services.PerClassResult[Canary]:
        for name in ("groups", "for_evidence", *_THRESHOLD_OPTIONS):
            if self.options[name] is not None and self.options[name] is not False:
                raise Invalid("This is for starting a canary, so it does not go with --stop.", name)
        running = {ClassRegion.from_row(canary): canary for canary in canaries.get_running().filter(release=release)}
        if not (scopes := [scope for scope in active_release.get_class_regions(*self.where) if scope in running]):
            raise Conflict(f"No canary of {release} is running{' there' if any(self.where) else ''}.")

        def stop(scope: ClassRegion) -> Canary:
            canaries.stop(self.actor, running[scope], self.options["reason"])
            return running[scope]

        return promotion_services.apply_to_each(scopes, stop)

    def _promote(self) -> None:
        release = self._get_release()
        promote = partial(promotion_services.promote, self.actor, release, *self.where, reason=self.options["reason"])
        try:
            outcome = promote(confirmed=self.options["yes"])
        except ConfirmationRequired as risk:
            self.write_status(str(risk).removesuffix(" This needs confirmation."))
            self.confirm("Promote it?", "Nothing was promoted.")
            outcome = promote(confirmed=True)
        except Refusal as refusal:
            if refusal.code in ("evidence_missing", "evidence_stale", "gate_blocked"):
                raise type(refusal)(f"{refusal} `loadline release status {release}` has the next step.") from None
            raise
        document = schemas.serialize_promotion_results(outcome)
        self._print_with_next_step(document, sections.format_promotions(document), release)

    def _rollback(self) -> None:
        release = None if self.options["name"] is None else self._get_release()
        outcome = roll_back(self.actor, release, *self.where, reason=self.options["reason"])
        document = schemas.serialize_promotion_results(outcome)
        again = fact("Next, to try it again on new evidence", f"loadline release status {outcome.done[0].baseline}")
        self.print_report(document, [*sections.format_promotions(document), again])

    def _discard(self) -> None:
        candidates.discard(self.actor, release := self._get_release(), self.options["reason"])
        message = line(f"The release “{release}” is retired, and raises no more reminders.")
        self.print_report(schemas.serialize_release(release), [message, fact("Next", "loadline release list")])

    def _prune(self) -> None:
        if (unused := local_builds.get_unused_builds(self.actor)) and not self.options["yes"]:
            for build in unused:
                self.write_status(f"{', '.join(build.releases)}: {build.bytes / 10**6:,.0f} MB in {build.folder}")
            self.write_status("Any other data folder of this user shares these copies, and would lose them too.")
            self.confirm("Remove them?", "Nothing was removed.")
        removed = local_builds.prune(self.actor, unused)
        names, freed = [name for build in removed for name in build.releases], sum(build.bytes for build in removed)
        message = f"Removed the browsers of {', '.join(names)}: {freed / 10**6:,.0f} MB."
        output = line(message if names else "This machine has no spare copy.")
        self.print_report({"releases": names, "bytes": freed}, [output])
