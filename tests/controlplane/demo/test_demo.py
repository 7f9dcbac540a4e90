"""The demo's environment, and how it reports a failed chapter."""

from pathlib import Path

import pytest

from controlplane.client import Refused
from controlplane.demo.system import ChapterFailed, build_environment
from controlplane.demo.tour import Chapter, Tour


def test_no_variable_that_could_name_a_real_system_is_passed_on():
    real = ["LOADLINE_DATABASE_URL", "LOADLINE_STORAGE_URL", "LOADLINE_EMAIL_URL", "PGHOSTADDR", "PGSERVICE"]
    inherited = dict.fromkeys([*real, "LOADLINE_DATA"], "real") | {"PATH": "/bin"}
    passed_on = build_environment(inherited, Path("/demo"), Path("/browser"), "password")
    assert "real" not in passed_on.values()
    assert (passed_on["LOADLINE_DATA"], passed_on["PATH"]) == ("/demo", "/bin")


@pytest.mark.parametrize("why", [ChapterFailed("No alert came."), Refused("conflict", "No alert came.")])
def test_a_chapter_that_does_not_come_off_says_why_and_ends_only_itself(why):
    def play(tour, result):
        raise why

    lines = []
    result = Tour(None, None, None, lines.append).run_chapter(5, Chapter("incident", "An incident", play))
    assert not result.came_off
    assert lines == ["\n5. An incident", f"   This chapter did not come off. {why}"]
