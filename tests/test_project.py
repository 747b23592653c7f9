"""The project as a whole: what each process imports, the wheel, and the manual."""

import doctest
import re
import shutil
import subprocess
import sys
import zipfile

from scripts.python_reference import build_reference
from tests.servers import ROOT

PACKAGES = ("cli", "data", "evaluation", "models", "service", "training")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_imported_modules(module):
    script = f"import sys, {module}; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return set(process.stdout.split())


def list_heading_anchors(page):
    """The fragment identifiers that GitHub derives from a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_help_imports_no_heavy_library():
    assert not list_imported_modules("explorank.cli.main") & {"numpy", "pandas", "flask", "redis"}


def test_export_imports_no_library_that_only_computations_need():
    assert not list_imported_modules("explorank.service.transfer.export") & {"pandas", "scipy.linalg"}


def test_a_request_worker_imports_no_data_frame_library_and_no_training_code():
    modules = list_imported_modules("explorank.service.web.server, explorank.service.web.app")
    assert "explorank.service.engine.ranking" in modules
    assert not modules & {"pandas", "duckdb", "sklearn", "explorank.training"}


def test_the_wheel_contains_every_source_file(tmp_path):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {f"explorank/{file.relative_to(tmp_path)}" for file in tmp_path.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_every_relative_link_has_an_existing_file_and_heading():
    broken_links = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_heading_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []


def test_the_python_reference_is_current():
    assert (ROOT / "docs" / "python-api.md").read_text() == build_reference(), "run `make reference`"


def test_the_examples_of_the_models_page_pass():
    results = doctest.testfile(str(ROOT / "docs" / "models.md"), module_relative=False, encoding="utf-8")
    assert results.failed == 0
    assert results.attempted > 5
