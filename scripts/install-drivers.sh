#!/usr/bin/env bash
# Gives a Linux machine without a GPU its software Vulkan drivers, in the cache folder where planrun looks for them.
# It needs no root.
#
#   install-drivers.sh [lavapipe] [swiftshader] [mpich]     (default: the first two, or SwiftShader if that is all there is)
#
# lavapipe, the faster one, comes from conda-forge with a Vulkan loader, so it needs micromamba, mamba or conda.
# Dawn rejects the lavapipe 22 of Debian 12.
# SwiftShader comes out of Debian's chromium-common package, so it needs apt's tools.
# MPICH, for the tests of several processes, comes from conda-forge too.
set -euo pipefail

drivers="${PLANRUN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/planrun}/drivers"

fail() {
  echo "install-drivers: $*" >&2
  exit 1
}

install_from_conda() {
  local name=$1 conda
  shift
  conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    fail "$name needs micromamba, mamba or conda on PATH; swiftshader does not"
  # Its files hold their own absolute path, so it is installed in place, and the marker says when it is whole.
  rm -rf "${drivers:?}/$name"
  CONDA_PKGS_DIRS="$work/packages" "$conda" create --quiet --yes --prefix "$drivers/$name" \
    --override-channels --channel conda-forge "$@" >&2 || {
    rm -rf "${drivers:?}/$name"
    fail "$name could not be installed from conda-forge"
  }
}

install_lavapipe() {
  install_from_conda lavapipe "mesa-lavapipe>=26" libvulkan-loader
}

install_mpich() {
  install_from_conda mpich "mpich>=5"
}

install_swiftshader() {
  command -v apt-get >/dev/null && command -v dpkg-deb >/dev/null || fail "SwiftShader needs apt-get and dpkg-deb"
  # Package lists of our own, since the system's may be absent and only root can update them.
  local apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/apt" -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$work/lists/partial" "$work/apt/archives/partial" "$work/swiftshader"
  "${apt[@]}" update >&2 || true
  (cd "$work" && "${apt[@]}" download chromium-common >&2) || fail "apt has no chromium-common, the package that holds SwiftShader"
  dpkg-deb --fsys-tarfile "$work"/chromium-common_*.deb |
    tar -x -C "$work/swiftshader" --strip-components=4 --wildcards '*/libvk_swiftshader.so' '*/vk_swiftshader_icd.json' '*/libvulkan.so.1'
  rm -rf "$drivers/swiftshader"
  mv "$work/swiftshader" "$drivers/swiftshader"
}

[ "$(uname -s)" = Linux ] || fail "this is for Linux; other systems have their own WebGPU drivers"
if [ $# -eq 0 ]; then
  bash "$0" lavapipe && exec bash "$0" swiftshader
  echo "install-drivers: going on with SwiftShader alone" >&2
  set -- swiftshader
fi
mkdir -p "$drivers"
drivers=$(cd "$drivers" && pwd)
if command -v flock >/dev/null; then
  exec 9>"$drivers/.lock"
  flock 9
fi
work=$(mktemp -d "$drivers/.work.XXXXXX")
trap 'rm -rf "$work"' EXIT

for driver in "$@"; do
  case "$driver" in
    lavapipe | swiftshader | mpich) ;;
    *) fail "unknown driver '$driver'; there are lavapipe, swiftshader and mpich" ;;
  esac
  if [ ! -e "$drivers/$driver/.installed" ]; then
    echo "installing $driver" >&2
    "install_$driver"
    touch "$drivers/$driver/.installed"
  fi
  echo "$driver is in $drivers/$driver"
done
