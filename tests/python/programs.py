"""Programs for a process of their own, as they signal it, fork it or end it."""

import subprocess
import sys
import textwrap


def run_program(code):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout
