import subprocess
import sys

import pytest

CALLED = """
from policies.compiled.kernel import kernel
STEP = 1
@kernel
def step():
    return 10 * STEP
"""
CALLER = """
from called import step
from policies.compiled.kernel import kernel
@kernel
def total():
    return 100 + step()
print(total(), sum(total.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_a_kernel_is_compiled_again_when_anything_that_it_uses_is_edited(tmp_path):
    def run(called):
        (tmp_path / "called.py").write_text(called)
        return subprocess.check_output([sys.executable, "-B", caller], text=True).strip()

    (caller := tmp_path / "caller.py").write_text(CALLER)
    assert [run(CALLED), run(CALLED)] == ["110 0", "110 1"]
    assert run(CALLED.replace("STEP = 1", "STEP = 2")) == "120 0"
    assert run(CALLED.replace("10 *", "30 *")) == "130 0"
