from typing import Any

from django.contrib.auth.models import User

from apps.configuration import exporting
from apps.core.commands import ActingCommand


class Command(ActingCommand):
    help = "Print the policy as a YAML file, without secrets."

    def act(self, actor: User, **options: Any) -> None:
        self.stdout.write(exporting.to_yaml(exporting.get_policy(actor)))
