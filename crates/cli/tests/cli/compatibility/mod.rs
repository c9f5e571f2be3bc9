// SPDX-License-Identifier: MPL-2.0
//! The table of commands in docs/reference/compatibility.md says what the commands do.

mod settings;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::{Command, Output};

const PAGE: &str = include_str!("../../../../../docs/reference/compatibility.md");
const OURS: &str = env!("CARGO_BIN_EXE_flux");

struct Entry {
    name: String,
    exists: bool,
    absent: Vec<String>,
}

/// The words in backquotes, where `a {b,c}` stands for `a b` and `a c`.
fn names(cell: &str) -> Vec<String> {
    let expand = |text: &str| {
        let (start, choices) = text.split_once('{').unwrap_or(("", text));
        choices
            .trim_end_matches('}')
            .split(',')
            .map(|choice| format!("{start}{choice}"))
            .collect::<Vec<_>>()
    };
    cell.split('`').skip(1).step_by(2).flat_map(expand).collect()
}

fn commands() -> Vec<Entry> {
    let section = PAGE
        .split("\n## ")
        .find(|section| section.lines().next() == Some("Commands"))
        .unwrap();
    let mut entries = Vec::new();
    for row in section.lines().filter(|line| line.starts_with("| `")) {
        let [_, subjects, status, absent, why, _] = row.split('|').map(str::trim).collect::<Vec<_>>()[..] else {
            panic!("expected four cells in {row}");
        };
        assert!(["same", "different", "absent"].contains(&status), "{row}");
        assert_eq!(
            status == "same",
            why.is_empty(),
            "only what is the same needs no reason: {row}"
        );
        let entry = |name| Entry {
            name,
            exists: status != "absent",
            absent: names(absent),
        };
        entries.extend(names(subjects).into_iter().map(entry));
    }
    assert!(entries.len() > 10, "the table was not read");
    entries
}

fn help(flux: &str, command: &str) -> Output {
    let mut help = Command::new(flux);
    help.args(command.split(' '))
        .arg("--help")
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .output()
        .unwrap()
}

/// The options that the lines of a help text begin with.
fn options(help: &Output) -> BTreeSet<String> {
    let text = String::from_utf8_lossy(&[&help.stdout[..], &help.stderr].concat()).into_owned();
    let lines = text
        .lines()
        .filter(|line| line.len() - line.trim_start().len() <= 8)
        .map(str::trim_start);
    let heads = lines
        .filter(|line| line.starts_with('-'))
        .filter_map(|line| line.split("  ").next());
    let words = heads.flat_map(|head| head.split([' ', ',', '=', '[', '.']));
    let is_option =
        |word: &&str| word.starts_with('-') && word.trim_start_matches('-').starts_with(char::is_alphanumeric);
    words.filter(is_option).map(str::to_owned).collect()
}

#[test]
fn commands_and_options_exist_as_the_page_says() {
    // `flux python` hands its arguments to an interpreter.
    for Entry { name, exists, absent } in commands().into_iter().filter(|entry| entry.name != "python") {
        let help = help(OURS, &name);
        assert_eq!(help.status.success(), exists, "flux {name}");
        assert!(
            absent.iter().all(|option| !options(&help).contains(option)),
            "flux {name} has one of {absent:?}"
        );
    }
}

#[test]
#[ignore = "needs flux-core, with the path of its flux in FERROFLUX_PEER"]
fn each_command_of_the_peer_is_listed() {
    let directory = Path::new(&std::env::var("FERROFLUX_PEER").unwrap()).with_file_name("../libexec/flux/cmd");
    let files = std::fs::read_dir(directory)
        .unwrap()
        .map(|file| file.unwrap().file_name().into_string().unwrap());
    let theirs = files.filter_map(|file| Some(file.strip_prefix("flux-")?.trim_end_matches(".py").to_owned()));
    let mut theirs: BTreeSet<_> = theirs.filter(|name| !name.starts_with("python3")).collect();
    assert!(theirs.contains("run"), "{theirs:?}");
    for Entry { name, .. } in commands() {
        theirs.remove(name.split(' ').next().unwrap());
    }
    assert!(theirs.is_empty(), "these are not listed: {theirs:?}");
}

#[test]
#[ignore = "needs flux-core, with the path of its flux in FERROFLUX_PEER"]
fn each_option_of_the_peer_is_ours_or_is_listed() {
    let (peer, mut compared, mut unlisted) = (std::env::var("FERROFLUX_PEER").unwrap(), 0, Vec::new());
    for Entry { name, absent, .. } in commands().iter().filter(|entry| entry.exists && entry.name != "python") {
        let (theirs, ours) = (options(&help(&peer, name)), options(&help(OURS, name)));
        compared += theirs.len();
        // An alias is not in our help. It is known by the complaint that its use leaves out.
        for option in theirs.difference(&ours).filter(|option| !absent.contains(option)) {
            let said = help(OURS, &format!("{name} {option}")).stderr;
            if String::from_utf8_lossy(&said).contains("unexpected argument") {
                unlisted.push(format!("{name} {option}"));
            }
        }
    }
    assert!(
        compared > 500 && unlisted.is_empty(),
        "of {compared} options, these are not listed: {unlisted:?}"
    );
}
