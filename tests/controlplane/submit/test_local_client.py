"""The temporary token with which `loadline submit` calls the local web."""

from contextlib import closing

import pytest
from django.db.models.functions import Now

from apps.core.auth import tokens
from apps.core.models import Token
from controlplane.submit import local_client

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_lapsed_loan_is_removed_by_the_next_and_no_other_token_is(admin):
    own, _ = tokens.issue(admin, admin, days=1)
    tokens.issue_temporary(admin)
    Token.objects.update(expires_at=Now())
    assert {own, tokens.issue_temporary(admin)[0], tokens.issue_temporary(admin)[0]} == set(Token.objects.all())


def test_a_loan_works_after_a_long_sleep_but_not_once_revoked_or_closed(admin, monkeypatch):
    monkeypatch.setattr(local_client, "_RENEW_S", -1)
    with closing(local_client.TemporaryToken(admin)) as loan:
        Token.objects.update(expires_at=Now())
        assert tokens.authenticate(loan.secret())
        Token.objects.all().delete()
        tokens.revoke(admin, tokens.authenticate(loan.secret()))
        assert tokens.authenticate(loan.secret()) is None
    assert (tokens.authenticate(loan.secret()), Token.objects.count()) == (None, 0)
