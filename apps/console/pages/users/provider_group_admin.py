"""Pages for provider groups, which map groups at the single sign-on provider to roles."""

from collections.abc import Iterator

from django.contrib.auth.models import User

from apps.configuration.entries.registry import ENTRY_KINDS
from apps.console.components import cells
from apps.console.pages.entry_admin import EntryAdmin
from apps.console.pages.users.user_admin import ROLES_HELP
from apps.core.rendering.sections import Banner, Facts, Section
from apps.core.states import Colour
from apps.policies import sso_users
from apps.policies.models import ProviderGroup, WorkloadClass


class ProviderGroupAdmin(EntryAdmin):
    kind = ENTRY_KINDS["provider_groups"]
    layout = {"Provider group": {"value": "At the provider", "roles": "Roles", "submits_to": "Submits to"}}
    extra_help = {"roles": ROLES_HELP}
    list_display = ["name", "at_the_provider", "roles", "submits_to"]
    empty_message = "Nobody gets in by single sign-on until an admin gives one of their groups a role."
    watches = "provider_group user class"
    references = {"submits_to": WorkloadClass}

    def at_the_provider(self, group: ProviderGroup) -> str:
        return cells.code(group.value)

    def submits_to(self, group: ProviderGroup) -> str:
        return cells.links(group.submits_to.all())

    def get_related_sections(self, user: User, group: ProviderGroup) -> Iterator[Section]:
        yield Facts("People", {"At their last sign-in": cells.links(sso_users.get_members(group))})

    def get_edit_notice(self, group: ProviderGroup) -> Banner:
        text = "Anyone who is left with no role loses their sessions and their tokens."
        return Banner("A change reaches its people at once", text, Colour.WARNING)
