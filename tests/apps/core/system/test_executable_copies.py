"""Content-addressed copies of programs."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from apps.core.system import executable_copies


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(executable_copies, "get_root", lambda: tmp_path / "kept" / "programs")
    folder = tmp_path / "source"
    (folder / "locales").mkdir(parents=True)
    (folder / "locales" / "en.pak").write_text("words")
    (folder / "program").write_text("one")
    (folder / "program").chmod(0o4700)
    return folder


def test_an_upgrade_makes_a_new_copy_and_leaves_the_old(source):
    old = executable_copies.ensure_copy(source)
    (source / "program").write_text("upgraded")
    new = executable_copies.ensure_copy(source)
    assert ((old / "program").read_text(), (new / "program").read_text()) == ("one", "upgraded")


def test_the_same_content_is_kept_once_even_by_several_at_once(source, tmp_path):
    twins = [shutil.copytree(source, tmp_path / f"twin {n}") for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(executable_copies.ensure_copy, twins)) == {executable_copies.ensure_copy(source)}


def test_a_removed_copy_is_made_again(source):
    shutil.rmtree(executable_copies.ensure_copy(source))
    assert (executable_copies.ensure_copy(source) / "locales" / "en.pak").read_text() == "words"


def test_anyone_can_run_the_copy_whatever_the_umask_and_it_is_never_setuid(source, tmp_path):
    before = os.umask(0o077)
    try:
        copy = executable_copies.ensure_copy(source)
    finally:
        os.umask(before)
    runnable = (tmp_path / "kept", copy.parent, copy, copy / "locales", copy / "program")
    assert {path.stat().st_mode & 0o7777 for path in runnable} == {0o755}
    assert (copy / "locales" / "en.pak").stat().st_mode & 0o7777 == 0o644
    assert tmp_path.stat().st_mode & 0o777 == 0o700


def test_links_inside_stay_links_and_links_that_leave_become_files(source, tmp_path):
    (tmp_path / "shared.so").write_text("library")
    (source / "outside.so").symlink_to("../shared.so")
    (source / "Current").symlink_to("locales")
    (source / "dangling").symlink_to("nowhere")
    copy = executable_copies.ensure_copy(source)
    shutil.rmtree(source)
    (tmp_path / "shared.so").unlink()
    assert (copy / "outside.so").read_text() == "library"
    assert (copy / "Current").is_symlink()
    assert (copy / "Current" / "en.pak").read_text() == "words"


def test_a_folder_too_large_to_be_a_program_is_not_copied(source):
    with (source / "sparse").open("wb") as file:
        file.truncate(4 * 10**9)
    with pytest.raises(OSError, match="more than 3 GB"):
        executable_copies.ensure_copy(source)


def test_a_variant_shares_the_copys_files_and_is_removed_with_it(source, tmp_path):
    copy = executable_copies.ensure_copy(source)
    variant = executable_copies.make_symlink_variant(copy, "program", tmp_path / "helper")
    assert ((variant / "program").readlink(), (copy / "program").read_text()) == (tmp_path / "helper", "one")
    assert (variant / "locales" / "en.pak").samefile(copy / "locales" / "en.pak")
    executable_copies.move_to_trash(copy)
    executable_copies.empty_trash()
    assert sorted(path.name for path in executable_copies.get_root().iterdir()) == ["lock", "notes"]
