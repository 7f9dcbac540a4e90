"""Starting and ending a measurement, without the task that runs it."""

import pytest
from django.db.models.functions import Now
from django_q.models import OrmQ

from apps.capacity.measurement import services as measurement_services
from apps.capacity.measurement.services import MeasurementRequest
from apps.capacity.models import Measurement
from apps.core import errors
from apps.fleet.models import Reservation
from apps.jobs import reaper
from apps.jobs.trials import reservations
from apps.jobs.trials import services as trials
from apps.policies.models import WorkloadClass
from tests.apps.capacity.support import default_class, logged
from tests.apps.configuration.support import apply, save
from tests.support.factories.evidence import begun, evidence, measured
from tests.support.factories.records import PAGE, Api, add_user, submit

ACTING = {"url": PAGE, "steps": [{"do": "click", "selector": "#buy"}]}


def start(actor, confirmed=True):
    return measurement_services.start(actor, MeasurementRequest(default_class()), confirmed=confirmed)


def test_it_needs_a_job_a_right_and_a_confirmation(admin, host):
    WorkloadClass.objects.update(representative=None)
    with pytest.raises(trials.CannotRunTrial, match="has no `representative`"):
        start(admin)
    save(admin, "classes", "default", representative={"url": PAGE})
    with pytest.raises(errors.Forbidden):
        start(add_user("judge", "approver"))
    with pytest.raises(errors.ConfirmationRequired, match=r"will take no other work.*No other host can run: default"):
        start(admin, confirmed=False)
    assert not Reservation.objects.exists()
    start(admin)
    with pytest.raises(errors.NoEligibleHost, match="one is reserved for a measurement of default"):
        start(admin)


def by_file(admin, fields):
    apply(admin, f"classes: [{ {'name': 'default', **fields} }]")


def by_api(admin, fields):
    assert Api(admin).call("PATCH", "classes/default", fields).status_code == 200


@pytest.mark.parametrize("write", [by_file, by_api])
def test_a_job_that_acts_runs_only_while_that_very_job_is_marked_safe(admin, host, write):
    write(admin, {"representative": ACTING})
    with pytest.raises(trials.CannotRunTrial, match="safe_to_rehearse: true"):
        start(admin)
    write(admin, {"safe_to_rehearse": True})
    write(admin, {"representative": ACTING, "weight": 2})
    assert (
        "acts on the site each time"
        in measurement_services.propose(admin, MeasurementRequest(default_class())).notices[-1]
    )
    write(admin, {"representative": ACTING | {"steps": [{"do": "click", "selector": "#pay"}]}})
    with pytest.raises(trials.CannotRunTrial, match="safe_to_rehearse: true"):
        start(admin)
    write(admin, {"representative": ACTING, "safe_to_rehearse": True})
    assert start(admin).state == "waiting"


def test_cancelling_returns_the_host_and_is_final(admin, host):
    measurement = begun(default_class(), host)
    with pytest.raises(errors.Forbidden):
        measurement_services.cancel(add_user("reader", "viewer"), measurement)
    measurement_services.save_progress(measurement, evidence(), "Closing.")
    for _ in range(2):
        measurement_services.cancel(admin, measurement)
    measurement_services.save_progress(measurement, evidence(), "Still going.")
    measurement_services.conclude(measurement, evidence())
    assert (measurement.state, measurement.progress) == ("cancelled", "admin cancelled it.")
    assert (measurement.recommended_limit, measurement.evidence.recommendation) == (None, None)
    assert ([data["why"] for data in logged("host.returned")], submit().state) == (["cancelled"], "queued")


def test_one_that_has_ended_cannot_be_cancelled(admin, host):
    with pytest.raises(errors.Conflict, match="as conclusive"):
        measurement_services.cancel(admin, measured(default_class(), host))


def test_an_inconclusive_run_recommends_nothing(host):
    measurement = begun(default_class(), host)
    measurement_services.conclude(measurement, evidence(), "It was too noisy.")
    assert (measurement.state, measurement.evidence.recommendation) == ("inconclusive", None)
    assert measurement.evidence.steps


def test_each_has_a_queue_of_its_own_and_leaves_no_message_behind(admin, host):
    save(admin, "classes", "default", representative={"url": PAGE})
    first = start(admin)
    first_queue = OrmQ.objects.get().key
    measurement_services.cancel(admin, first)
    assert not measurement_services.mark_running(first)
    second = start(admin)
    assert OrmQ.objects.get().key == reservations.get_task_queue_name(second.reservation_id) != first_queue


def test_one_whose_reservation_has_lapsed_ends_as_inconclusive(host):
    begun(default_class(), host)
    measurement_services.end_abandoned_measurements()
    assert Measurement.objects.get().state == "running"
    Reservation.objects.update(lapses_at=Now())
    reaper.end_overdue()
    measurement_services.end_abandoned_measurements()
    measurement_services.end_abandoned_measurements()
    assert Measurement.objects.get().progress.startswith("It was cut off")
    assert len(logged("measurement.inconclusive")) == 1
