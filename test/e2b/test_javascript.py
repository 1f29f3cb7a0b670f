import os
import subprocess
from pathlib import Path

import pytest

NODE = os.environ.get("NODE", "node")


@pytest.mark.parametrize(("script", "daemon"), [("sandboxes.js", "plain"), ("templates.js", "helped")])
def test_the_javascript_sdk(script, daemon, request):
    if int(subprocess.check_output([NODE, "-p", "parseInt(process.versions.node)"])) < 22:
        pytest.skip("needs Node 22 or later, as NODE or on PATH")
    request.getfixturevalue(daemon)
    subprocess.run([NODE, Path(__file__).with_name("js") / script], check=True)
