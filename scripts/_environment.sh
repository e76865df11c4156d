# Sourced by the other scripts. `prepare [extra]` makes .venv, and installs the project into it
# unless that was already done for this pyproject.toml. PYTHON chooses the interpreter.
# AMP_ZOO_TORCH holds pip's arguments for a torch and torchvision to install first, such as
# "torch torchvision --index-url URL", or wheel files. That build stays until another is named.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python="$root/.venv/bin/python"
torch_choice="$root/.venv/torch-choice.txt"  # the AMP_ZOO_TORCH that is installed
torch_pins="$root/.venv/torch-pins.txt"      # the versions that it brought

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

pip_install() {
  local bar=off  # a log gets pip's lines, and only a terminal its bars
  if [ -t 2 ]; then
    bar=on
  fi
  "$python" -m pip install --progress-bar "$bar" "$@" >&2
}

wants_another_torch() {
  [ -n "${AMP_ZOO_TORCH:-}" ] && [ "$AMP_ZOO_TORCH" != "$(cat "$torch_choice" 2>/dev/null)" ]
}

install_chosen_torch() {
  rm -f "$torch_choice" "$root"/.venv/installed*.toml
  # Builds for different CUDA versions can share a version number, and pip would keep the old one.
  # shellcheck disable=SC2086  # it holds several arguments
  if ! pip_install --force-reinstall $AMP_ZOO_TORCH; then
    echo "pip could not install AMP_ZOO_TORCH=\"$AMP_ZOO_TORCH\"." >&2
    return 1
  fi
  "$python" -m pip list --format=freeze | sed -n -E '/^torch(vision)?==/p' >"$torch_pins"
  printf '%s\n' "$AMP_ZOO_TORCH" >"$torch_choice"
}

install_project() {
  if [ ! -s "$torch_pins" ]; then
    pip_install --editable "$1"
  # Without the pins, pip would quietly replace a chosen torch that does not suit the project.
  elif ! pip_install --constraint "$torch_pins" --editable "$1"; then
    echo "If pip names a conflict with torch, set AMP_ZOO_TORCH to a torch and a torchvision" \
      "that pyproject.toml allows." >&2
    return 1
  fi
}

prepare() {
  local extra=${1:-} interpreter
  local stamp="$root/.venv/installed${extra:+-$extra}.toml"
  if cmp -s "$root/pyproject.toml" "$stamp" && ! wants_another_torch; then
    return
  fi
  echo "Installing into $root/.venv. This takes a few minutes, once." >&2
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    interpreter=$(find_python)
    "$interpreter" -m venv "$root/.venv"
    rm -f "$torch_choice" "$torch_pins"
  fi
  if wants_another_torch; then
    install_chosen_torch
  fi
  install_project "$root${extra:+[$extra]}"
  cp "$root/pyproject.toml" "$stamp"
  cp "$root/pyproject.toml" "$root/.venv/installed.toml"
}
