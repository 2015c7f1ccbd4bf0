"""The C extension, and the dependencies that suit this interpreter. Everything else is in pyproject.toml."""

import re
import sys
import sysconfig
from glob import glob
from pathlib import Path

from setuptools import Extension, setup

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

declared = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["tool"]["batchproc"]
left_out = declared["needs-gil"] if sysconfig.get_config_var("Py_GIL_DISABLED") else []

setup(
    install_requires=[
        line for line in declared["dependencies"] if re.split("[<>=;]", line)[0] not in left_out
    ],
    ext_modules=[
        Extension(
            "batchproc._native",
            sources=sorted(glob("batchproc/_native/**/*.c", recursive=True)),
            depends=sorted(glob("batchproc/_native/**/*.h", recursive=True)),
            include_dirs=["batchproc/_native"],
            extra_compile_args=["/std:c11"] if sys.platform == "win32" else ["-O3", "-fvisibility=hidden"],
        )
    ],
)
