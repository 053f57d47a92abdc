"""Prints an installed Python that gets the other lerobot release than this one does, if there is any."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

versions = ("3.12", "3.13") if sys.version_info < (3, 12) else ("3.11",)
pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser() / "versions"
for version in versions:
    for python in (shutil.which(f"python{version}"), *sorted(pyenv.glob(f"{version}.*/bin/python"))):
        # A pyenv shim is on the path even when its version is not selected.
        if python and subprocess.run([python, "-c", ""], capture_output=True).returncode == 0:
            print(python)
            sys.exit()
