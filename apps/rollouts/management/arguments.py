"""The subcommands and options of `loadline release`."""

from django.core.management.base import CommandParser

from apps.core.management.output import add_subcommand
from apps.rollouts.evidence import Threshold


def add_arguments(parser: CommandParser) -> None:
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
    add.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="FLAG",
        help="launch it with this, as in --option=--disable-gpu; repeat it for more",
    )
    compare.add_argument("--quick", action="store_true", help="take 2 minutes at most for each comparison")
    compare.add_argument("--yes", action="store_true", help="start without asking")
    comparison.add_argument("--cancel", action="store_true", help="stop it, and return its host to service")
    promote.add_argument("--yes", action="store_true", help="also if fewer hosts hold it than serve now")
    prune.add_argument("--yes", action="store_true", help="remove them without asking")

    canary.add_argument("--groups", type=int, metavar="N", help="one to a host; by default, one for each host shape")
    canary.add_argument(
        "--for-evidence", action="store_true", help="as the owner, let live jobs stand in for trial jobs"
    )
    canary.add_argument(
        "--failure-rise",
        type=float,
        metavar="SHARE",
        help=f"drain it if this much larger a share of jobs fails ({Threshold.failure_rise})",
    )
    canary.add_argument(
        "--slowdown", type=float, metavar="SHARE", help=f"drain it if p95 is this much longer ({Threshold.slowdown})"
    )
    canary.add_argument("--stop", action="store_true", help="end its canaries")
