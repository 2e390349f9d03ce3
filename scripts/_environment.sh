# Sourced by the other scripts: finds Python and keeps the checkout's virtual environment current.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
tools=$root/.tools

fail() {
  echo "error: $*" >&2
  exit 1
}

# Prints the first interpreter that is new enough. $PYTHON chooses one.
find_python() {
  local name names=(python3 python3.11 python3.12 python3.13 python3.14 python)
  [[ -z ${PYTHON:-} ]] || names=("$PYTHON")
  for name in "${names[@]}"; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  fail "Python 3.11 or later is needed, and none of these is one: ${names[*]}." \
    "Install it, or set PYTHON to its path."
}

# create_venv FOLDER: keeps one that works, adding pip if another tool made it without.
create_venv() {
  local python advice="On Debian and Ubuntu, install the python3-venv package."
  if [[ ! -x $1/bin/python ]]; then
    python=$(find_python) || exit
    "$python" -m venv --clear "$1" || fail "could not create $1. $advice"
  fi
  "$1/bin/python" -m pip --version >/dev/null 2>&1 || "$1/bin/python" -m ensurepip >&2 ||
    fail "$1 has no pip. $advice"
}

# is_current STAMP FILE...: whether STAMP was written for these files as they are, in this place.
is_current() {
  [[ -f $1 && $(<"$1") == "$(fingerprint "${@:2}")" ]]
}

fingerprint() {
  cksum "$@"
}

# install_once KIND PIP_ARGUMENT...: a stamp is written last, so an interrupted install is redone.
install_once() {
  local kind=$1 inputs=("$root/pyproject.toml")
  [[ $kind == runtime ]] || inputs+=("$root/requirements-dev.txt")
  if [[ -x $venv/bin/python ]] && is_current "$venv/.$kind-installed" "${inputs[@]}"; then return; fi
  echo "Installing the $kind packages into $venv" >&2
  create_venv "$venv"
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "${@:2}" \
    --editable "$root"
  # pip would compile on one core. Some packages hold files for other Pythons, which do not compile.
  (cd "$venv" && bin/python -m compileall -qq -j 0 -x /tests/ lib) || true
  fingerprint "$root/pyproject.toml" >"$venv/.runtime-installed"
  fingerprint "${inputs[@]}" >"$venv/.$kind-installed"
}

set_up_runtime() {
  install_once runtime
}

set_up_development() {
  install_once development --requirement "$root/requirements-dev.txt"
}
