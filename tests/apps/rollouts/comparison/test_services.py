"""Starting, queueing and cancelling comparisons, and keeping their sample files."""

from datetime import timedelta

import pytest
from django.core.files.storage import default_storage
from django.db.models.functions import Now

from apps.core.errors import ConfirmationRequired, Conflict, Forbidden, NoEligibleHost
from apps.fleet import hosts
from apps.jobs.trials import reservations
from apps.rollouts.comparison import output_samples
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.evidence import Verdict
from apps.rollouts.models import Comparison, ComparisonFile
from tests.apps.rollouts.support import edit
from tests.support.factories.records import PAGE, add_class, add_host, add_user
from tests.support.factories.rollouts import PICTURE, candidate, compared, comparing, conclude, store_samples


@pytest.fixture
def three(admin, new):
    """Start three comparisons on one host."""
    for name in ("reports", "shop"):
        add_class(name, representative={"url": PAGE})
    return comparison_services.start(admin, new, confirmed=True)[0]


def with_the_host():
    comparison_services.advance_queue()
    return list(Comparison.objects.filter(reservation__in=reservations.live()))


def test_it_takes_a_role_and_a_confirmation(admin, new):
    with pytest.raises(Forbidden):
        comparison_services.start(add_user("judge", "approver"), new, confirmed=True)
    with pytest.raises(ConfirmationRequired):
        comparison_services.start(admin, new, confirmed=False)
    assert not Comparison.objects.exists()
    comparison_services.start(add_user("on-call", "operator"), new, confirmed=True)
    with pytest.raises(Conflict, match="is comparing the same"):
        comparison_services.start(admin, new, confirmed=True)


def test_a_class_that_cannot_be_rehearsed_holds_up_no_other_and_is_no_pass(admin, new):
    add_class("orders")
    (comparison,), skipped = comparison_services.start(admin, new, confirmed=True)
    assert [(str(scope), refusal.code) for scope, refusal in skipped.items()] == [
        ("orders in local", "cannot_rehearse")
    ]
    conclude(comparison)
    assert (
        comparison_services.get_overall_verdict([comparison], {}),
        comparison_services.get_overall_verdict([comparison], skipped),
    ) == (
        "pass",
        "inconclusive",
    )


def test_they_take_turns_on_a_host(admin, three):
    first, second, third = three
    assert with_the_host() == [first]
    comparison_services.cancel(admin, second)
    assert with_the_host() == [first]
    conclude(first)
    assert with_the_host() == [third]
    with pytest.raises(Conflict, match="as pass"):
        comparison_services.cancel(admin, first)


def test_one_whose_process_is_lost_is_cut_off_and_the_next_goes_on(three):
    first, second, _ = three
    comparison_services.mark_running(first)
    reservations.end(first.reservation, "lapsed")
    assert with_the_host() == [second]
    comparison_services.conclude(first, Verdict.PASS, "Too late.")
    assert (first.state, first.progress[:14]) == ("inconclusive", "It was cut off")


def test_none_waits_for_a_host_that_is_gone(host, three):
    reservations.end_on_host(host, "host_stopped")
    hosts.mark_stopped(host)
    assert with_the_host() == []
    assert {comparison.state for comparison in Comparison.objects.all()} == {"inconclusive"}


def test_a_host_that_holds_both_is_preferred_and_else_two_of_one_shape_are_taken(admin, host, scope):
    new = candidate("157.0.1")
    add_host("large", limit=16).releases.set([new])
    with pytest.raises(NoEligibleHost, match="two of one shape"):
        comparison_services.propose(admin, new)
    (fresh := add_host("fresh")).releases.set([new])
    (comparison,) = comparing(new, scope.workload_class)
    assert (comparison.reservation.host, comparison.baseline_reservation.host) == (fresh, host)
    comparison_services.cancel(admin, comparison)
    assert not reservations.live().exists()
    host.releases.add(new)
    (planned,) = comparison_services.propose(admin, new).planned
    assert planned.host == planned.baseline_host == host


def test_the_pair_to_show_is_kept_for_the_owner_as_long_as_artifacts_are(admin, new, scope):
    comparison = compared(new, scope.workload_class, "blocked", differs=True, files=True)
    keys = list(comparison.files.values_list("key", flat=True))
    (unfinished,) = comparing(new, scope.workload_class)
    store_samples(unfinished)
    assert not output_samples.delete_expired_files()
    shown = output_samples.get_shown_files(admin, comparison)
    assert {file.side for file in shown if file.name == PICTURE} == {"baseline", "candidate", "marked"}
    assert set(filter(default_storage.exists, keys)) == {file.key for file in shown}
    with pytest.raises(Forbidden):
        output_samples.get_shown_files(add_user("on-call", "operator"), comparison)

    edit(scope.workload_class, retain_artifacts_days=2)
    for days, left in ((1, 5), (3, 0)):
        Comparison.objects.filter(pk=comparison.pk).update(finished_at=Now() - timedelta(days=days))
        output_samples.delete_expired_files()
        assert comparison.files.count() == len(list(filter(default_storage.exists, keys))) == left
    assert ComparisonFile.objects.count() == 4 * output_samples.MIN_SAMPLES
