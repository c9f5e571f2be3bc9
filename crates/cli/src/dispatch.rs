// SPDX-License-Identifier: MPL-2.0
//! Finds the command that was typed, runs it, and turns its error into a message and an exit code.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::bail;
use clap::CommandFactory;
use ferroflux_format::text;

use crate::command::{Command, print_usage};
use crate::front::{OptionsArgs, external};
use crate::output::warning;

/// The exit code that a shell reports for a process that SIGPIPE has killed.
const CLOSED_PIPE: u8 = 128 + libc::SIGPIPE as u8;

/// Runs `flux ARGUMENTS`.
pub fn run(areas: &[&[Command]], mut arguments: Vec<OsString>) -> ExitCode {
    let commands: Vec<&Command> = areas.iter().copied().flatten().collect();
    let options = match OptionsArgs::take(&mut arguments) {
        Ok(options) => options,
        Err(error) => return report("flux", &error),
    };
    if arguments.first().is_some_and(|word| word == "help") {
        arguments.remove(0);
        arguments.push("--help".into());
    }
    let typed = |command: &&&Command| {
        let mut words = arguments.iter();
        command
            .name
            .split(' ')
            .all(|word| words.next().is_some_and(|argument| argument == word))
    };
    match commands.iter().filter(typed).max_by_key(|command| command.name.len()) {
        Some(command) => {
            options.announce(format_args!("{} is built in", command.name));
            let rest = arguments.split_off(command.name.split(' ').count());
            let program = command.name.split(' ').next().unwrap_or_default();
            command
                .run(rest)
                .unwrap_or_else(|error| report(&format!("flux-{program}"), &error))
        }
        None => run_other(&commands, &arguments, &options).unwrap_or_else(|error| report("flux", &error)),
    }
}

/// Runs a program from outside, unless the first word begins a command of ours.
fn run_other(commands: &[&Command], arguments: &[OsString], options: &OptionsArgs) -> anyhow::Result<ExitCode> {
    let is_ours = |word: &OsString| {
        commands
            .iter()
            .any(|command| command.name.split(' ').next() == word.to_str())
    };
    if let Some((name, rest)) = arguments.split_first().filter(|(name, _)| !is_ours(name))
        && let Some(program) = external::find(name, options)
    {
        return Err(external::run(&program, rest));
    }
    explain(commands, arguments)
}

fn report(program: &str, error: &anyhow::Error) -> ExitCode {
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        print_usage(usage);
        return if usage.use_stderr() {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        };
    }
    let closed = |cause: &(dyn std::error::Error + 'static)| {
        let json = || cause.downcast_ref::<serde_json::Error>()?.io_error_kind();
        cause.downcast_ref::<io::Error>().map(io::Error::kind).or_else(json) == Some(io::ErrorKind::BrokenPipe)
    };
    if error.chain().any(closed) {
        return ExitCode::from(CLOSED_PIPE);
    }
    let message = format!("{error:#}");
    let lines: Vec<_> = message.lines().map(text::escape).collect();
    warning!("{program}: {}", lines.join("\n"));
    ExitCode::FAILURE
}

/// The arguments name no command: list the commands of the group that they do name, or suggest one.
fn explain(commands: &[&Command], arguments: &[OsString]) -> anyhow::Result<ExitCode> {
    let mut group = String::new();
    let mut words = arguments.iter().map(|word| word.to_string_lossy());
    let stray = words.find(|word| {
        let longer = format!("{group}{word} ");
        let is_group = commands.iter().any(|command| command.name.starts_with(&longer));
        if is_group {
            group = longer;
        }
        !is_group
    });
    let members = members(commands, &group);
    match stray.as_deref() {
        None => list(&mut io::stderr(), &group, &members).map(|()| ExitCode::FAILURE),
        Some("-h" | "--help") => list(&mut io::stdout(), &group, &members).map(|()| ExitCode::SUCCESS),
        Some(word) => match nearest(commands, &group, word) {
            Some(name) => bail!("`flux {group}{word}` is not a command; did you mean `flux {name}`?"),
            None => bail!("`flux {group}{word}` is not a command; `flux {group}--help` lists them"),
        },
    }
}

/// Suggests a command for the unknown `word` in `group`: one of that name in another group, or a similar one in this
/// group.
fn nearest(commands: &[&Command], group: &str, word: &str) -> Option<String> {
    let shown: Vec<_> = commands
        .iter()
        .copied()
        .filter(|command| !command.definition().is_hide_set())
        .collect();
    let elsewhere = shown
        .iter()
        .map(|command| command.name)
        .filter(|name| name.rsplit(' ').next() == Some(word));
    let elsewhere = elsewhere.min_by_key(|name| (name.matches(' ').count(), !name.starts_with("job ")));
    let likeness = |name: &str| {
        (
            strsim::damerau_levenshtein(word, name),
            -strsim::jaro_winkler(word, name),
        )
    };
    let alike = members(&shown, group).into_keys().map(|name| (likeness(name), name));
    let alike = alike.filter(|((edits, score), name)| *edits == 1 && name.len() > 2 || *score < -0.8);
    match alike.min_by(|(a, _), (b, _)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))) {
        Some(((edits, _), name)) if edits == 1 || elsewhere.is_none() => Some(format!("{group}{name}")),
        _ => elsewhere.map(str::to_owned),
    }
}

/// The commands of a group, by their next word.
pub fn members<'a>(commands: &[&'a Command], group: &str) -> BTreeMap<&'a str, Vec<&'a Command>> {
    let mut members = BTreeMap::<_, Vec<_>>::new();
    for command in commands {
        if let Some(rest) = command.name.strip_prefix(group) {
            members
                .entry(rest.split(' ').next().unwrap_or(rest))
                .or_default()
                .push(*command);
        }
    }
    members
}

fn list(out: &mut impl Write, group: &str, members: &BTreeMap<&str, Vec<&Command>>) -> anyhow::Result<()> {
    writeln!(out, "Usage: flux {group}COMMAND [OPTIONS]\n\nCommands:")?;
    for (word, commands) in members {
        let prefix = format!("{group}{word} ");
        let about = match commands
            .iter()
            .find(|command| !command.name.starts_with(&prefix))
            .map(|c| c.definition())
        {
            Some(definition) if definition.is_hide_set() => continue,
            Some(definition) => definition.get_about().map(ToString::to_string).unwrap_or_default(),
            None => self::members(commands, &prefix)
                .into_keys()
                .collect::<Vec<_>>()
                .join(" | "),
        };
        writeln!(out, "  {word:<14}{about}")?;
    }
    if group.is_empty() {
        let mut options = OptionsArgs::command().long_about(None).help_template("{options}");
        writeln!(
            out,
            "\nOptions, before the command:\n{}",
            options.render_help().to_string().trim_end()
        )?;
    }
    let example = if group.is_empty() {
        "run"
    } else {
        members.keys().next().copied().unwrap_or_default()
    };
    Ok(writeln!(out, "\nExample:\n  flux {group}{example} --help")?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_command_is_well_defined_and_has_an_example() {
        let mut names = std::collections::BTreeSet::new();
        for command in crate::AREAS.iter().copied().flatten() {
            let (name, definition) = (command.name, command.definition());
            assert!(names.insert(name), "two commands are named {name}");
            assert!(definition.get_about().is_some(), "{name} does not say what it does");
            let help = definition.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(
                definition.is_hide_set() || help.contains("Example") && help.contains("flux "),
                "{name} has no example"
            );
            definition.debug_assert();
        }
    }
}
