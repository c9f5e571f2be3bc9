// SPDX-License-Identifier: MPL-2.0
//! The interface of a command: a definition of its options, and a function that runs it.
//!
//! Only the definition of the command that was typed is ever built, which keeps the start of `flux` short.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::error::{ContextKind, ErrorKind};

use crate::output::warning;

/// The parsed arguments of a command.
///
/// Its doc comment is its help, and `after_help` holds an example. An error is printed as `flux-NAME: CAUSE` and
/// makes the exit code 1. Write with `writeln!` and pass on the error: a closed pipe then ends the command quietly.
pub trait Run: clap::Parser {
    /// The exit code when the arguments can't be parsed.
    const USAGE_EXIT_CODE: u8 = 1;

    /// Advice on what to write in place of an unknown option. Without it, clap suggests a similar spelling.
    fn advice(_option: &str) -> Option<&'static str> {
        None
    }

    /// Runs the command.
    fn run(self) -> anyhow::Result<ExitCode>;
}

/// An entry in the table of commands.
pub struct Command {
    /// The words after `flux`, such as `job attach`. One name may begin another.
    pub name: &'static str,
    definition: fn() -> clap::Command,
    run: fn(clap::Command, Vec<OsString>) -> anyhow::Result<ExitCode>,
}

impl Command {
    /// The command `name`, whose arguments are an `A`.
    pub const fn new<A: Run>(name: &'static str) -> Command {
        Command {
            name,
            definition: A::command,
            run: parse_and_run::<A>,
        }
    }

    /// Its options and help.
    pub fn definition(&self) -> clap::Command {
        (self.definition)()
            .name(self.name)
            .bin_name(format!("flux {}", self.name))
            .no_binary_name(true)
            .infer_long_args(true)
            .args_override_self(true)
            .max_term_width(120)
    }

    /// Runs it on the arguments that follow its name.
    pub fn run(&self, arguments: Vec<OsString>) -> anyhow::Result<ExitCode> {
        (self.run)(self.definition(), arguments)
    }
}

fn parse_and_run<A: Run>(mut definition: clap::Command, arguments: Vec<OsString>) -> anyhow::Result<ExitCode> {
    let parsed = definition.try_get_matches_from_mut(&arguments).or_else(|error| {
        let again = with_equals(&definition, arguments).map(|arguments| definition.try_get_matches_from_mut(arguments));
        again.and_then(Result::ok).ok_or(error)
    });
    let mut matches = match parsed {
        Err(usage) if usage.use_stderr() => {
            match advise::<A>(&usage) {
                Some(message) => warning!("error: {message}"),
                None => print_usage(&usage),
            }
            return Ok(A::USAGE_EXIT_CODE.into());
        }
        matches => matches?,
    };
    A::from_arg_matches_mut(&mut matches)
        .map_err(|error| error.format(&mut definition))?
        .run()
}

/// The message for an unknown option, if the command has advice for it.
pub fn advise<A: Run>(usage: &clap::Error) -> Option<String> {
    let argument = usage
        .get(ContextKind::InvalidArg)
        .filter(|_| usage.kind() == ErrorKind::UnknownArgument)?
        .to_string();
    let option = argument.split('=').next()?;
    A::advice(option).map(|advice| format!("there is no option {option}: {advice}"))
}

/// Prints the help, or what is wrong with a command line. clap writes an error in pieces, which suits only a terminal.
pub fn print_usage(usage: &clap::Error) {
    if usage.use_stderr() && !io::stderr().is_terminal() {
        warning!("{}", usage.to_string().trim_end());
    } else {
        _ = usage.print();
    }
}

/// Turns the first word such as `-Lalways` into `-L=always`. For an option whose value is optional, clap accepts only
/// the second form.
fn with_equals(definition: &clap::Command, mut arguments: Vec<OsString>) -> Option<Vec<OsString>> {
    let options = definition
        .get_arguments()
        .filter(|option| option.is_require_equals_set());
    let shorts: Vec<_> = options
        .filter_map(|option| Some(format!("-{}", option.get_short()?)))
        .collect();
    let respell = |word: &str| {
        let (short, value) = shorts
            .iter()
            .find_map(|short| Some((short, word.strip_prefix(short)?)))?;
        (!value.is_empty() && !value.starts_with('=')).then(|| format!("{short}={value}"))
    };
    let (word, respelt) = arguments
        .iter_mut()
        .find_map(|word| respell(word.to_str()?).map(|new| (word, new)))?;
    *word = respelt.into();
    Some(arguments)
}
