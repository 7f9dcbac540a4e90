"""The folders stay small enough to read, say what they hold, and are mirrored by the tests."""

import ast
from collections import Counter

from tests.support.system import CHECKOUT

MAX_MODULES = 16
SOURCE = ("apps", "controlplane")
# Django gives these their names and their purpose, and a migration is never moved.
DJANGO_FOLDERS = {"migrations", "commands"}


def list_modules(*folders):
    return [path.relative_to(CHECKOUT) for folder in folders for path in (CHECKOUT / folder).rglob("*.py")]


def test_no_folder_has_too_many_modules():
    counts = Counter(module.parent for module in list_modules(*SOURCE, "tests", "benchmarks"))
    too_wide = {str(folder): count for folder, count in counts.items() if count > MAX_MODULES}
    assert {folder: count for folder, count in too_wide.items() if not folder.endswith("/migrations")} == {}


def test_each_source_package_says_in_one_line_what_it_holds():
    def is_described(package):
        init = CHECKOUT / package / "__init__.py"
        return init.exists() and len((ast.get_docstring(ast.parse(init.read_text())) or "").splitlines()) == 1

    packages = {module.parent for module in list_modules(*SOURCE) if module.parent.name not in DJANGO_FOLDERS}
    assert sorted(str(package) for package in packages if not is_described(package)) == []


def test_each_test_folder_mirrors_a_source_folder():
    tested = {module.parent.relative_to("tests") for module in list_modules(*(f"tests/{name}" for name in SOURCE))}
    assert tested
    assert sorted(map(str, tested - {module.parent for module in list_modules(*SOURCE)})) == []
