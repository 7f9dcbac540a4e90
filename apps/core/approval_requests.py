"""Base models and shared rules for requests that a second person approves or rejects."""

from collections.abc import Mapping
from typing import Any, NoReturn

from django.conf import settings
from django.contrib.auth.models import User
from django.db import models
from django.db.models.functions import Now

from apps.core.errors import Conflict, Forbidden, Invalid
from apps.core.models import NumberedModel
from apps.core.states import Colour, State
from apps.core.transitions import StateMachine

MAX_COMMENT_LENGTH = 2000


class RequestState(State):
    PENDING = "pending", Colour.WARNING, "Waiting for approval"
    APPROVED = "approved", Colour.SUCCESS, "Approved"
    REJECTED = "rejected", Colour.DANGER, "Rejected"
    WITHDRAWN = "withdrawn", Colour.NEUTRAL, "Withdrawn"
    APPLIED = "applied", Colour.SUCCESS, "Needed no approval"


class ImmutableRecord(NumberedModel):
    """A row that cannot be saved twice or deleted. While it is open, only conditional updates change it."""

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{str(self._meta.verbose_name).capitalize()} {self.pk}"

    def save(self, **kwargs: Any) -> None:
        if not self._state.adding:
            raise TypeError(f"A {self._meta.verbose_name} is never rewritten.")
        super().save(**kwargs)

    def delete(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"A {self._meta.verbose_name} is never deleted.")


class ApprovalRequest(ImmutableRecord):
    state = models.CharField(max_length=16, choices=RequestState, default=RequestState.PENDING)
    requested_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    requested_at = models.DateTimeField(db_default=Now())
    reason = models.TextField(blank=True, help_text="The requester's.")
    decided_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+")
    decided_at = models.DateTimeField(null=True, blank=True)
    comment = models.TextField(blank=True, help_text="Of whoever decided.")
    is_own_approval = models.BooleanField(default=False, help_text="The requester was the only approver.")

    class Meta:
        abstract = True


def clean_comment(text: str, field: str) -> str:
    comment = text.replace("\r\n", "\n").strip()
    if len(comment) > MAX_COMMENT_LENGTH or not " ".join(comment.split()).isprintable():
        raise Invalid(f"Must be at most {MAX_COMMENT_LENGTH} printable characters.", field)
    return comment


def get_self_approval_error(actor: User, requested_by: User, approvers: models.QuerySet[User]) -> str | None:
    """Return an error message if the actor is the requester and another approver exists."""
    if actor != requested_by or not (others := [user.username for user in approvers.exclude(pk=actor.pk)[:5]]):
        return None
    return f"{actor} asked for this, so another approver decides: {', '.join(others)}."


def require_pending(request: ApprovalRequest) -> None:
    if request.state != RequestState.PENDING:
        raise Conflict(f"The request is {request.state} already.")


def decide(
    kind: str,
    request: ApprovalRequest,
    to: RequestState,
    actor: User,
    approvers: models.QuerySet[User],
    comment: str,
    fields: Mapping[str, Any],
    **data: Any,
) -> None:
    """Move a pending request to `to`. Of two concurrent decisions, one raises Conflict.

    The caller has checked the actor's permission, and has opened a transaction.
    """
    comment = clean_comment(comment, "comment")
    if to == RequestState.APPROVED and (reason := get_self_approval_error(actor, request.requested_by, approvers)):
        raise Forbidden(reason)
    if to == RequestState.REJECTED and not comment:
        raise Invalid("Say why, for the requester.", "comment")
    is_own = to == RequestState.APPROVED and actor == request.requested_by
    fields = {**fields, "decided_by": actor, "decided_at": Now(), "comment": comment, "is_own_approval": is_own}
    state_machine = StateMachine(kind, {to: {RequestState.PENDING}})
    moved = state_machine.move(request, to, fields=fields, actor=actor, wake=True, own_approval=is_own, **data)
    request.refresh_from_db()
    if not moved:
        require_pending(request)
