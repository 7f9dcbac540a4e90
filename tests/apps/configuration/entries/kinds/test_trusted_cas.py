"""A route's `trusted_cas` in policy files and the event log."""

import textwrap

from apps.configuration.policy_file import export as policy_export
from apps.core.models import Event
from apps.policies.models import Route
from tests.apps.configuration.support import apply, faults
from tests.support.servers.tls import make_ca

CA = make_ca()


def policy(pem):
    return f"routes:\n  - name: corp\n    trusted_cas: |\n{textwrap.indent(pem, ' ' * 6)}"


def test_certificates_are_applied_exported_logged_by_name_and_removed(admin):
    apply(admin, policy(CA.pem))
    assert Route.objects.get(name="corp").rules().trusted_cas == CA.pem
    (line,) = Event.objects.get(kind="route.created", subject="corp").data["changes"]["trusted_cas"]["to"]
    assert line.startswith("CN=Example Root CA, valid until 20")

    logged = Event.objects.count()
    apply(admin, policy_export.to_yaml(policy_export.get_policy(admin)))
    apply(admin, 'routes: [{name: corp, trusted_cas: "${CA}"}]', {"CA": CA.pem.replace("\n", "\r\n")})
    assert Event.objects.count() == logged

    apply(admin, "routes: [{name: corp, trusted_cas: null}]")
    assert Route.objects.get(name="corp").trusted_cas == ""


def test_a_private_key_is_refused_at_its_place_and_not_quoted(admin):
    (fault,) = faults(admin, policy(CA.pem + CA.key_pem))
    assert fault.endswith("routes[0].trusted_cas: This contains a private key. Remove it, and give only certificates.")
