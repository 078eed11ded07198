"""Runs Python in a fresh process."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
_OUR_WARNING = re.compile(rf"(<string>|{re.escape(str(ROOT))}/\w\S*):\d+: \w*Warning")


def python(*arguments, cwd=ROOT, **environment):
    """The program must succeed, and no line of this project's may cause a warning."""
    command = [sys.executable, "-W", "default", *map(str, arguments)]
    environment = os.environ | environment
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert not _OUR_WARNING.search(done.stderr), done.stderr
    return done
