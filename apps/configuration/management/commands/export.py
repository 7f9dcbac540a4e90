from typing import Any

from django.contrib.auth.models import User

from apps.configuration.policy_file import export as policy_export
from apps.core.management.base import ActingCommand


class Command(ActingCommand):
    help = "Print the policy as a YAML file, without secrets."

    def act(self, actor: User, **options: Any) -> None:
        self.stdout.write(policy_export.to_yaml(policy_export.get_policy(actor)))
