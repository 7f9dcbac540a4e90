"""Parsing libpq's `options` parameter."""

import pytest

from apps.core.db.session_options import SessionOptions


@pytest.mark.parametrize(
    ("options", "settings", "startup"),
    [
        ("", {}, ""),
        ("-c work_mem=9MB  -cjit=off --lock-timeout=1s", {"work_mem": "9MB", "jit": "off", "lock_timeout": "1s"}, ""),
        ("-c work_mem=1MB -c WORK_MEM=2MB", {"work_mem": "2MB"}, ""),
        (r"-c search_path=a,\ b -c my.path=c:\\d=e", {"search_path": "a, b", "my.path": r"c:\d=e"}, ""),
        ("-c search_path= -c jit=off", {"search_path": "", "jit": "off"}, ""),
        (r"endpoint=my-cluster -c jit=off -e a\ b", {"jit": "off"}, r"endpoint=my-cluster -e a\ b"),
        ("-c jit", {}, "-c jit"),
    ],
)
def test_settings_are_separated_from_what_must_be_sent_at_startup(options, settings, startup):
    assert SessionOptions.parse(options) == (settings, startup)
