"""What the commands that pause, resume, drain and retire share."""

import json
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.commands import ActingCommand
from apps.core.errors import Invalid
from apps.core.lookup import named
from apps.fleet.models import Group, Host
from apps.jobs import controls
from apps.jobs.controls import Control, Target
from apps.policies.models import WorkloadClass


def _target(options: dict[str, Any]) -> Target:
    if options.get("class") is not None:
        return named(WorkloadClass.objects.all(), options["class"], "--class")
    if options["host"] is not None:
        return named(Host.objects.all(), options["host"], "--host")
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
        target = _target(options)
        changed = controls.apply(actor, target, self.control, options["reason"])
        told = self.stderr if options["json"] else self.stdout
        it = f"The {controls.kind_of(target)} {controls.name_of(target)}"
        effect = controls.EFFECTS[type(target)][self.control]
        mode = controls.mode_of(target)
        told.write(f"{it} is {mode}. {effect}" if changed else f"{it} was {mode} already.", style_func=str)
        if options.get("wait"):
            told.flush()
            controls.wait_until_empty(target)
            told.write(f"{it} has nothing left to run.", style_func=str)
        if options["json"]:
            which = {controls.kind_of(target): target.pk if isinstance(target, Group) else target.name}
            self.stdout.write(json.dumps(which | {"mode": mode, "changed": changed} | controls.load_of(target)))
