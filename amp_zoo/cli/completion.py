"""`--shell-completion`. Hydra finds the candidates, and the scripts that ask for them are ours.

Hydra's own scripts know `python app.py`, and not `python -m amp_zoo`.
"""

import re
import shlex
import sys

from amp_zoo.errors import UserError

QUERIES = ("query=bash", "query=zsh", "query=fish")
_COMMAND = re.compile(r".*?(?:-m\s*amp_zoo|scripts/run)\s")

_BASH = """\
_amp_zoo_complete() {
    local line=${COMP_LINE:0:COMP_POINT} candidate
    [[ $line == *"-m amp_zoo "* || $line == *"scripts/run "* ]] || return 0
    # The shell replaces only $2, which may be the part of the word after its "=".
    local word=${line##* }
    local before=${word%"$2"}
    COMPREPLY=()
    for candidate in $(COMP_LINE=$line PYTHON -m amp_zoo -sc query=bash 2>/dev/null); do
        [[ $candidate == "$word"* ]] && COMPREPLY+=("${candidate#"$before"}")
    done
    type compopt >/dev/null 2>&1 && compopt -o nospace 2>/dev/null
    return 0
}
complete -o default -F _amp_zoo_complete python python3 scripts/run"""

_FISH = """\
function _amp_zoo_complete
    COMP_LINE=(commandline -cp) PYTHON -m amp_zoo -sc query=fish 2>/dev/null
end
for name in python python3
    complete -c $name -f -a '(_amp_zoo_complete)' \\
        -n 'string match -q -- "*-m amp_zoo *" (commandline -cp)'
end"""

# zsh runs bash's through bashcompinit.
_SCRIPTS = {"install=bash": _BASH, "install=zsh": _BASH, "install=fish": _FISH}


def script(request: str) -> str:
    """Return the script for `install=SHELL`."""
    if request not in _SCRIPTS:
        raise UserError(f"--shell-completion takes one of {', '.join(_SCRIPTS)}.")
    return _SCRIPTS[request].replace("PYTHON", shlex.quote(sys.executable))


def typed_arguments(line: str) -> str:
    """Return what follows the command in a line that is being typed."""
    command = _COMMAND.match(line)
    return line[command.end() :] if command else line.partition(" ")[2]
