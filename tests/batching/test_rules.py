import json
import subprocess
import sys

import pytest


def test_every_rule_equals_the_loop_through_the_second_derivative(root):
    pytest.importorskip("expecttest")
    script = root / "tests/batching/operator_database.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"faults": {}, "untested": []}
