"""Reads the assembler's report on a kernel."""

import re

from lstm_ext.backends.cuda import compiler

# "Performance Loss" is how it says that it serialised wgmma.
COMPLAINT = re.compile(r"warning|Performance Loss|[1-9]\d* bytes (stack frame|spill)")


def compile_cleanly(plan, gpu):
    """The report must not be empty, and must have no spill and no warning."""
    log = compiler.compile_kernel(plan.kernel(), gpu.arch).log
    assert "0 bytes spill stores" in log and not COMPLAINT.search(log), (plan, log)
    if plan.kernel().arch_suffix:
        # With fewer registers at its start, a block would wait for ever to take more.
        assert f"Used {65536 // plan.geometry(gpu).threads // 8 * 8} registers" in log
