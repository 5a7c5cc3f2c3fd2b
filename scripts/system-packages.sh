#!/usr/bin/env bash
# Unpacks the Debian packages that the tests need and this machine lacks. It needs no root and changes only FOLDER.
#   scripts/system-packages.sh FOLDER
set -euo pipefail
# bubblewrap is the sandbox for generated code. SGLang builds the hash of its file storage with ninja and OpenSSL.
# prometheus has promtool, which checks the alerts. Mooncake links the last three.
packages=(bubblewrap ninja-build libssl-dev prometheus libibverbs1 libnuma1 libcurl4)
folder=$(realpath -m "$1")
[ "$(cat "$folder/.built" 2>/dev/null)" != "${packages[*]}" ] || exit 0
! dpkg -s "${packages[@]}" >/dev/null 2>&1 || exit 0
command -v apt-get >/dev/null || { echo "There is no apt-get to fetch these: ${packages[*]}" >&2; exit 1; }

echo "Unpacking system packages into $folder" >&2
mkdir -p "$folder/apt/partial"
trap 'rm -rf "$folder/apt"' EXIT
cd "$folder/apt"
apt() { LC_ALL=C apt-get -qq -o "Dir::State::Lists=$PWD" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)" "$@"; }
apt update
# A version in brackets marks an upgrade. Those are left out, so that nothing shadows the system's own libraries.
missing=$(apt install --simulate --no-install-recommends --no-upgrade "${packages[@]}" | awk '/^Inst [^ ]+ \(/ {print $2}')
for package in $missing; do
  apt download "$package"
  dpkg -x "$package"_*.deb "$folder"
done
echo "${packages[*]}" >"$folder/.built"
