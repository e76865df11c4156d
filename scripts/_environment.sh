# Sourced by the other scripts. `prepare [extra]` makes .venv, and installs the project into it
# unless that was already done for this pyproject.toml. PYTHON chooses the interpreter.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python="$root/.venv/bin/python"

find_python() {
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11; do
    if "$candidate" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "amp_zoo needs Python 3.11, 3.12 or 3.13. Install one, or point PYTHON at it." >&2
  return 1
}

prepare() {
  local extra=${1:-} interpreter
  local stamp="$root/.venv/installed${extra:+-$extra}.toml"
  if cmp -s "$root/pyproject.toml" "$stamp"; then
    return
  fi
  echo "Installing into $root/.venv. This takes a few minutes, once." >&2
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    interpreter=$(find_python)
    "$interpreter" -m venv "$root/.venv"
  fi
  "$python" -m pip install --quiet --editable "$root${extra:+[$extra]}" >&2
  cp "$root/pyproject.toml" "$stamp"
  cp "$root/pyproject.toml" "$root/.venv/installed.toml"
}
