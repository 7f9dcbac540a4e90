"""The readiness checklist's finding about a host without the sandbox."""

from django.urls import reverse

from apps.configuration.readiness import checklist
from apps.fleet.models import Host
from tests.apps.console.test_roles import console_of


def sandbox_findings():
    findings = [finding for item in checklist.build_checklist().items for finding in item.findings]
    return [(finding.status, finding.message) for finding in findings if "sandbox" in finding.message]


def test_a_running_host_without_the_sandbox_is_a_finding_that_links_to_the_host(admin, host):
    assert sandbox_findings() == []
    Host.objects.update(sandboxed=False, sandbox_note="No user namespaces.")
    assert sandbox_findings() == [("to_do", "The host one has no sandbox. No user namespaces.")]
    page = console_of("admin").get(reverse("admin:readiness")).text
    assert "The host one has no sandbox." in page
    assert reverse("admin:fleet_host_change", args=[host.pk]) in page
    Host.objects.update(state="stopped")
    assert sandbox_findings() == []
