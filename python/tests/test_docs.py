# SPDX-License-Identifier: MPL-2.0
"""The examples in the docs.

The blocks of a page that follow a line `<!-- run -->` are run in order, in one instance of four brokers:

- `console`: each `$ COMMAND`, continued by `> `, must print what follows it. `...` stands for any text, and job ids,
  durations and the user `ada` for any other.
- `python`: each `print(...)  # TEXT` must print its text.
- `sh`: it must succeed. Each `./PROGRAM` that it names does nothing, and `$id` is a job that was canceled as it ran.
- `toml`: an instance must start with it as its configuration.
- `yaml`: it must be a valid jobspec.

In every other block, the commands and long options of `flux` must exist.
"""

import functools
import getpass
import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RUN = re.compile(r"^<!-- run -->\n```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SHELL = re.compile(r"^```(?:sh|console)\n((?s:.*?))^```$|^\n((?: {4}.*\n)+)", re.MULTILINE)
VARYING = {r"\.\.\.": ".*", r"ƒ\w+": r"ƒ\w+", r"\d+\.\d+[smhd]\b": r"[\d.]+m?[smhd]", r"\bada\b": getpass.getuser()}
MUST_SUCCEED = ">.printed 2>&1 || { echo failed; cat .printed; }"
NEXT = "--- next example"


def steps(language, text):
    """Give each shell command of a block, with the output that it must have."""
    if language == "console":
        for command, output in re.findall(r"^\$ (.*\n(?:>.*\n)*)((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
            yield re.sub(r"\n> ?", "\n", command), output
    elif language == "python":
        yield f"flux python -c {shlex.quote(text)}", "\n".join(re.findall(r"print\(.*\)  # (.*)", text))
    elif language == "toml":
        start = "flux start --config-path=.example.toml true"
        yield f"printf %s {shlex.quote(text)} >.example.toml; {start} {MUST_SUCCEED}", ""
    elif language == "yaml":
        check = "import sys, flux.job; flux.job.Jobspec.from_yaml_stream(sys.stdin)"
        yield f"printf %s {shlex.quote(text)} | flux python -c '{check}'", ""
    else:
        assert language == "sh"
        # A stand-in is a file of its own. An example that writes its program would write through a link.
        programs = re.findall(r"(?<= )\./[\w-]+", text)
        stand_ins = "".join(f"echo '#!/bin/sh' >{name}; chmod +x {name}\n" for name in programs)
        yield f"{stand_ins}bash -ec {shlex.quote(text)} {MUST_SUCCEED}", ""


def pattern(expected):
    parts = re.split(f"({'|'.join(VARYING)})", squeezed(expected))
    wild = {part: new for part in parts[1::2] for old, new in VARYING.items() if re.fullmatch(old, part)}
    return "".join(wild.get(part) or re.escape(part) for part in parts)


def squeezed(text):
    return "\n".join(" ".join(line.split()) for line in text.strip().splitlines())


@pytest.mark.parametrize("page", [page for page in PAGES if RUN.search(page.read_text())], ids=lambda page: page.name)
def test_examples_print_what_the_page_says(page, sh):
    examples = [step for block in RUN.findall(page.read_text()) for step in steps(*block)]
    if any("$id" in command for command, _ in examples):
        examples.insert(0, ("export id=$(flux submit --wait-event=start sleep 600); flux cancel $id", ""))
    Path(".examples").write_text("exec 2>&1\n" + "".join(f"{command}\necho '{NEXT}'\n" for command, _ in examples))
    outputs = sh("flux start -s4 bash .examples").split(NEXT)
    assert len(outputs) == len(examples) + 1
    for (command, expected), output in zip(examples, outputs):
        assert re.fullmatch(pattern(expected), squeezed(output)), f"{command}\nprinted\n{output}"


@functools.cache
def help_of(*words):
    """Give the help of the longest command that the words begin with, and how many words that has."""
    for count in range(len(words), 0, -1):
        text = subprocess.run(["flux", "help", *words[:count]], capture_output=True, text=True).stdout
        if f"Usage: flux {' '.join(words[:count])}" in text and "\nCommands:\n" not in text:
            return text, count
    return "", 0


def faults(line):
    for name, rest in re.findall(r"(?<![\w/.#-])flux((?: [a-zR][a-z-]*(?![\w./=:]))+)(?=([^|;&#)]*))", line):
        text, count = help_of(*name.split()[:3])
        if not text:
            yield f"flux{name}"
        for word in [*name.split()[count:], *rest.split()]:
            if not word.startswith("-") and re.search(r"Usage:.*(COMMAND|ARGUMENTS|SCRIPT)", text):
                break
            if (option := re.match(r"--[a-z][\w-]*", word)) and not re.search(rf"{option[0]}(?![\w-])", text):
                yield f"flux{name} {option[0]}"


def test_commands_and_options_exist():
    assert list(faults("flux job nonsense; flux jobs --nonsense=1; flux run ./app --any")) == [
        "flux job nonsense",
        "flux jobs --nonsense",
    ]
    blocks = [(page.name, "".join(block)) for page in PAGES for block in SHELL.findall(page.read_text())]
    assert [(name, fault) for name, text in blocks for line in text.splitlines() for fault in faults(line)] == []


def anchors(page):
    """Give the anchors that GitHub makes of a page's headings."""
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Give the file and the anchor of each link that stays in the repository."""
    found = re.findall(r"\]\(([^:)#]*)(?:#([^)]*))?\)", page.read_text())
    return [((page.parent / path if path else page).resolve(), anchor) for path, anchor in found]


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page in {*PAGES, *ROOT.glob("*.md")}
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(ROOT / "docs/README.md")}
    assert [page for page in ROOT.glob("docs/*/*.md") if page.resolve() not in listed] == []


def test_the_paths_in_the_developers_pages_lead_to_files():
    text = (ROOT / "docs/dev/rfcs.md").read_text().split("\n## Departures")[0]
    text += (ROOT / "docs/dev/architecture.md").read_text()
    named = re.findall(r"`(\w+/(?:src|tests|library)/[\w./]*)`", text)
    assert named
    assert [name for name in named if not (ROOT / "crates" / name).exists()] == []
