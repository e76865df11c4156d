"""Find the paths that a command may change, by reading it much as a shell would.

It errs towards too many paths, since setting one aside does no harm.
"""

import glob
import itertools
import os
import re
import shlex
from pathlib import Path

from amp_zoo.check.runner.files.programs import Command, Target, targets_of

_SHELLS = ("sh", "bash", "zsh", "dash", "ksh", "source", ".")
# Words that come before the name of the program.
_PREFIXES = {
    *("if", "then", "elif", "else", "while", "until", "do", "!", "{", "export"),
    *("env", "nohup", "time", "timeout", "nice", "setsid", "stdbuf", "exec", "command", "xargs"),
}
_OPERATORS = "();<>|&\n"
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_SUBSTITUTION = re.compile(r"\$\(([^()]*)\)|`([^`]*)`")
_VARIABLE = re.compile(r"\$\{(\w+)[^}]*\}|\$(\w+|[@*])")
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_DEEPEST = 5  # scripts that run scripts


class Shell:
    """Follows the folder and the variables through a command line, and collects its targets."""

    def __init__(self, folder: Path, variables: dict[str, str]) -> None:
        self.targets: list[Target] = []
        self.notes: list[str] = []
        self._folder = folder
        self._variables = {name: [x] for name, x in variables.items()}  # a loop's has many values
        self._named: list[str] = []  # the paths so far, any of which a pipe may pass on
        self._depth = 0

    def run(self, words: list[str]) -> None:
        """Read one command whose words are final, as in `subprocess.run([...])`."""
        prefixes: list[str] = []
        while words and self._is_prefix(words[0], after_prefix=bool(prefixes)):
            prefixes.append(words[0])
            words = words[1:]
        if not words:
            return
        program, arguments = Path(words[0]).name or words[0], words[1:]
        if "xargs" in prefixes:
            arguments = [*(self._named or ["."]), *arguments]
        if program in ("cd", "pushd"):
            self._folder /= (arguments or self._variables.get("HOME") or ["."])[-1]
        elif program == "for":
            self._variables[arguments[0] if arguments else ""] = arguments[2:]
        elif program == "read":
            self._variables |= {x: list(self._named) for x in arguments}
        elif program in _SHELLS:
            self._run_shell(arguments)
        elif "/" in words[0] and _is_shell_script(self._folder / words[0]):
            self._run_shell(words)
        else:
            is_hooked = not ("env" in prefixes and "-i" in prefixes)
            command = Command([words[0], *arguments], self._folder, is_hooked, self.notes)
            self._add(targets_of(command))
            self._named += [str(x) for x in command.paths if os.path.lexists(x)]

    def run_line(self, line: str) -> None:
        """Read a line, or a whole script, in the shell's language."""
        line = re.sub(r"(?m)^\s*#.*$", "", line.replace("\\\n", " "))
        line = re.sub(r"(?<=\s)\d(?=[<>])", "", line)  # as in 2>errors.txt
        line = re.sub(r"\$\(pwd\)|`pwd`", "${PWD}", line)
        substitutions: list[str] = []

        def name_substitution(match: re.Match[str]) -> str:
            substitutions.append(match[1] or match[2] or "")
            return f"${{output_{len(substitutions) - 1}}}"

        while _SUBSTITUTION.search(line):
            line = _SUBSTITUTION.sub(name_substitution, line)
        self._run_tokens(_tokens(line), substitutions)

    def _run_tokens(self, tokens: list[str], substitutions: list[str]) -> None:
        words: list[str] = []
        folders, redirection = [], ""
        for token in [*tokens, ";"]:
            if token and not token.strip(_OPERATORS):
                redirection = token if set(token) & set("<>") else ""
                if not redirection or token.strip("<>&|"):
                    self.run(words)
                    words = []
                folders += [self._folder] * token.count("(")
                for _ in range(min(token.count(")"), len(folders))):
                    self._folder = folders.pop()
                continue
            for number in re.findall(r"\$\{output_(\d+)\}", token):
                self._substitute(int(number), substitutions)
            values = self._expanded(token)
            if ">" in redirection and not (redirection.endswith("&") and token.isdigit()):
                self._add([Target(self._folder / x, "edit", False) for x in values])
            elif redirection:
                self._named += [str(self._folder / x) for x in values]
            elif (match := _ASSIGNMENT.match(token)) and set(words) <= _PREFIXES:
                self._variables[match[1]] = self._expanded(match[2])
            else:
                words += values
            redirection = ""

    def _substitute(self, number: int, substitutions: list[str]) -> None:
        """Let the output of `$(command)` be any path that the command names, or else any text."""
        known, folder = len(self._named), self._folder
        for inner in substitutions[number : number + 1]:
            self._run_tokens(_tokens(inner), substitutions[:number])
        self._variables[f"output_{number}"] = self._named[known:] or ["*"]
        self._folder = folder

    def _is_prefix(self, word: str, after_prefix: bool) -> bool:
        is_option = after_prefix and re.match(r"-|\d|\{\}", word)
        return bool(word in _PREFIXES or is_option or _ASSIGNMENT.match(word))

    def _run_shell(self, arguments: list[str]) -> None:
        operands = [x for x in arguments if not x.startswith("-")]
        if not operands or self._depth == _DEEPEST:
            return
        is_line = any(re.fullmatch(r"-[a-z]*c[a-z]*", x) for x in arguments)
        script, values = self._folder / operands[0], operands[1:] if is_line else operands
        if not is_line and not os.access(script, os.R_OK):
            return
        self._variables |= {str(i): [x] for i, x in enumerate(values)}
        self._variables |= {"@": values[1:], "*": values[1:]}
        folder, self._depth = self._folder, self._depth + 1
        self.run_line(operands[0] if is_line else script.read_text(errors="surrogateescape"))
        self._folder, self._depth = folder, self._depth - 1

    def _expanded(self, word: str) -> list[str]:
        """Return the words that a word stands for, after variables, braces and wildcards."""
        variables = self._variables | {"PWD": [str(self._folder)]}
        parts = _VARIABLE.split(re.sub(r"^~(?=/|$)", "${HOME}", word))
        choices = [[parts[0]]]
        for braced, bare, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            choices += [variables.get(braced or bare) or [""], [text]]
        words = [y for x in itertools.product(*choices) for y in _without_braces("".join(x))]
        return [y for x in words for y in sorted(glob.glob(x, root_dir=self._folder)) or [x]]  # noqa: PTH207

    def _add(self, targets: list[Target]) -> None:
        # After `mv a b`, writing to b would reach the saved a, which is the same file.
        moved = [x for x in self.targets if x.moves_to]
        for target, source in itertools.product(targets, moved):
            if target.how != "remove" and target.path.is_relative_to(source.moves_to or ""):
                self.targets.append(Target(source.path, "edit"))
        self.targets += targets


def _tokens(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        return list(lexer)
    except ValueError:  # a lone quote, as in a comment or a here-document
        return _tokens(re.sub(r"['\"\\]", "", line))


def _without_braces(word: str) -> list[str]:
    if not (match := _BRACES.search(word)) or " " in word:
        return [word]
    start, end = word[: match.start()], word[match.end() :]
    return [y for x in match[1].split(",") for y in _without_braces(start + x + end)]


def _is_shell_script(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return path.suffix == ".sh" or bool(re.match(rb"#!.*\b(ba|z|da)?sh\b", file.read(80)))
    except OSError:
        return False
