"""The base class of the pause, resume, drain and retire commands."""

import json
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Invalid
from apps.core.management.base import ActingCommand
from apps.fleet.models import Group, Host
from apps.jobs import controls
from apps.jobs.controls import Control, ControlTarget
from apps.policies.models import WorkloadClass


def _get_target(options: dict[str, Any]) -> ControlTarget:
    if options.get("class") is not None:
        return get_by_name(WorkloadClass.objects.all(), options["class"], "--class")
    if options["host"] is not None:
        return get_by_name(Host.objects.all(), options["host"], "--host")
    if group := Group.objects.filter(pk=options["group"]).first():
        return group
    raise Invalid(f"There is no group {options['group']}.", "--group")


class ControlCommand(ActingCommand):
    control: Control

    def add_arguments(self, parser: CommandParser) -> None:
        targets = parser.add_mutually_exclusive_group(required=True)
        for model, effects in controls.EFFECTS.items():
            if effect := effects.get(self.control):
                kind, metavar = (int, "NUMBER") if model is Group else (str, "NAME")
                targets.add_argument(f"--{model._meta.verbose_name}", type=kind, metavar=metavar, help=effect)
        parser.add_argument("--reason", default="", help="why, for the log")
        parser.add_argument("--json", action="store_true", help="print the outcome as JSON")

    def act(self, actor: User, **options: Any) -> None:
        target = _get_target(options)
        changed = controls.apply(actor, target, self.control, options["reason"])
        output = self.stderr if options["json"] else self.stdout
        label = f"The {controls.get_kind(target)} {controls.get_name(target)}"
        effect = controls.EFFECTS[type(target)][self.control]
        mode = controls.get_mode(target)
        output.write(f"{label} is {mode}. {effect}" if changed else f"{label} was {mode} already.", style_func=str)
        if options.get("wait"):
            output.flush()
            controls.wait_until_empty(target)
            output.write(f"{label} has nothing left to run.", style_func=str)
        if options["json"]:
            identifier = {controls.get_kind(target): target.pk if isinstance(target, Group) else target.name}
            self.stdout.write(json.dumps(identifier | {"mode": mode, "changed": changed} | controls.count_load(target)))
