"""The package as a whole: its surface, its command and its wheel."""

import subprocess
import sys
import zipfile
from pathlib import Path

import oscar_kv

ROOT = Path(__file__).parents[1]


def python(*arguments, **settings):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, **settings).stdout


def test_the_public_names():
    assert set(oscar_kv.__all__) == {
        "OscarCache",
        "OscarError",
        "Profile",
        "calibrate",
        "disable",
        "enable",
        "load_profile",
    }
    assert all(getattr(oscar_kv, name).__name__ == name for name in oscar_kv.__all__)


def test_the_command_starts_without_the_heavy_libraries():
    code = "import sys, oscar_kv.cli as c; c.build_app(); print({'torch', 'transformers'} & set(sys.modules))"
    assert python("-c", code).strip() == "set()"
    assert python("-m", "oscar_kv", "--version") == f"oscar-kv {oscar_kv.__version__}\n"


def test_serving_never_imports_what_measures():
    code = "import sys, oscar_kv.cli as c; c.build_app('serve'); print('oscar_eval' in sys.modules)"
    assert python("-c", code).strip() == "False"


def test_a_wheel_holds_the_kernels_and_the_texts(tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob(f"oscar_kv-{oscar_kv.__version__}-py3-none-any.whl")
    files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert {path.relative_to(ROOT / "src").as_posix() for path in files} <= set(zipfile.ZipFile(wheel).namelist())
