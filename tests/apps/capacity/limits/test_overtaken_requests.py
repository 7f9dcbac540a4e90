"""No page or checklist suggests approving a request that a lowering has overtaken."""

from apps.capacity.limits import services as limit_services
from apps.configuration.readiness import checklist
from apps.rollouts.promotion import gate
from tests.support.factories.evidence import measured, requested
from tests.support.factories.records import add_class
from tests.support.factories.rollouts import candidate, place_of


def test_the_gate_asks_for_a_new_request(admin, host):
    shop, new = add_class("shop"), candidate("157.0.1", host)

    def fixes():
        return next(item.fixes for item in gate.build_checklist(place_of(shop), new).items if item.need == "limit")

    requested(measured(shop, host, release=new))
    assert fixes() == ("approve",)
    limit_services.lower_limits(admin, shop, per_host=2)
    assert fixes() == ("request",)


def test_readiness_asks_for_a_new_request(admin, host):
    def fix():
        capacity = next(item for item in checklist.build_checklist().items if item.key == "capacity")
        return next(finding.fixes[0].what for finding in capacity.findings if finding.workload_class == shop)

    measurement = measured(shop := add_class("shop"), host)
    requested(measurement)
    assert fix() == "Decide on the limit"
    limit_services.lower_limits(admin, shop, per_host=2)
    assert fix() == "Request the limit"
    requested(measurement)
    assert fix() == "Decide on the limit"
