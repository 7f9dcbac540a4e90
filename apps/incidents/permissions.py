"""Who may review an incident, authorise its closing and add notes to it."""

from django.contrib.auth.models import User

from apps.core.auth import accounts
from apps.incidents.models import Incident
from apps.jobs import controls
from apps.policies.permissions import can_approve, can_operate


def can_review(user: User, incident: Incident) -> bool:
    return controls.can_control(user, incident.scope) and not accounts.is_service_account(user)


def can_authorise(user: User, incident: Incident) -> bool:
    if accounts.is_service_account(user):
        return False
    classes = incident.affected.all()
    return can_operate(user) or (bool(classes) and all(can_approve(user, workload_class) for workload_class in classes))


def can_note(user: User, incident: Incident) -> bool:
    return can_operate(user) or any(can_approve(user, workload_class) for workload_class in incident.affected.all())
