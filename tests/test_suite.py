"""The set-up that the other tests rely on."""

import subprocess
import sys

from support import ROOT


def test_the_list_of_slow_tests_names_tests_that_exist():
    for line in (ROOT / "tests/slow.txt").read_text().splitlines()[1:]:
        file, _, name = line.partition("::")
        assert (f"def {name}(" if name else "def test_") in (ROOT / "tests" / file).read_text(), line


def test_ctrl_c_is_tested_even_if_the_suite_starts_with_it_ignored(tmp_path):
    test = "tests/cli/test_main.py::test_ctrl_c_leaves_no_file"
    pytest = sys.executable, "-m", "pytest", "--numprocesses=1", f"--basetemp={tmp_path}", test
    subprocess.run(["bash", "-c", 'trap "" INT; exec "$@"', "bash", *pytest], cwd=ROOT, check=True)
