# Sourced by `run` and `test`: builds .venv with the given requirements, unless it is up to date, and sets $bin.
# $PYTHON picks the interpreter.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$root/.venv/bin

ensure_environment() {
  local name=$1 stamp
  shift
  stamp=$({ echo "$root" "$@"; cat "$root/pyproject.toml"; } | cksum)
  [ "$(cat "$root/.venv/.built-$name" 2>/dev/null)" != "$stamp" ] || return 0
  echo "Installing into $root/.venv" >&2
  [ -x "$bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
  "$bin/python" -m pip install --quiet --disable-pip-version-check --no-compile torch==2.13.0 "$@" >&2
  echo "$stamp" >"$root/.venv/.built-$name"
}

# Nothing is compiled at install time, so without bytecode caching every start would compile PyTorch again.
unset PYTHONDONTWRITEBYTECODE
