# Sourced, with the engine's name and the folder, by the scripts that build an engine's environment for a CPU.
# It ends the script if the folder is up to date. Otherwise it makes the folder, and sets $root and $site.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
folder=${2:-$root/.venv-$1}
stamp=$(cat "$0" "${BASH_SOURCE[0]}" "$root/pyproject.toml" <(echo "$root") | sha256sum)
[ "$(cat "$folder/.built" 2>/dev/null)" != "$stamp" ] || exit 0

[ -x "$folder/bin/python" ] || "${PYTHON:-python3}" -m venv "$folder"
site=$("$folder/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

# Only a small part of these packages is ever imported, so compiling them all would cost more than it saves.
install() { "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }

finish() {
  # This torchvision registers operators that a CPU build of torch lacks. Text models use none of them.
  : >"$site/torchvision/_meta_registrations.py"
  echo "$stamp" >"$folder/.built"
}
