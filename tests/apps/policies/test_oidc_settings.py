"""Parsing the LOADLINE_OIDC_* variables."""

import pytest
from django.core.exceptions import ImproperlyConfigured

from apps.policies import oidc_settings


def read(**variables):
    return oidc_settings.read_provider({f"LOADLINE_OIDC_{name.upper()}": value for name, value in variables.items()})


def test_two_variables_are_enough():
    assert read() is None
    provider = read(issuer="https://id.example/realm/", client_id="loadline")
    assert (provider.issuer, provider.scopes) == ("https://id.example/realm/", "openid profile email")
    assert provider.discovery_url == "https://id.example/realm/.well-known/openid-configuration"


def test_openid_is_always_asked_for_and_the_secret_is_never_shown():
    provider = read(issuer="http://[::1]:9400", client_id="a", client_secret="hunter2", scopes="email, groups")
    assert provider.scopes == "openid email groups"
    assert "hunter2" not in repr(provider)


@pytest.mark.parametrize(
    ("issuer", "said"),
    [
        ("", "needs both"),
        ("id.example", "https://"),
        ("http://id.example", "only for loopback"),
        ("http://127.0.0.1.example", "only for loopback"),
        ("https://[", "https://"),
        ("https://user:secret@id.example", "no query or login"),
        ("https://id.example/.well-known/openid-configuration", "Leave out"),
    ],
)
def test_a_bad_issuer_is_named(issuer, said):
    with pytest.raises(ImproperlyConfigured, match=said):
        read(issuer=issuer, client_id="loadline")
