// SPDX-License-Identifier: MPL-2.0
//! `flux completions` and `flux generate`, which turn the definitions behind `--help` into files for shells and `man`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::CommandFactory;

use super::{OptionsArgs, manual};
use crate::command::{Command, Run};
use crate::dispatch::members;

#[derive(Clone, Copy, clap::ValueEnum)]
enum CompletionShell {
    Bash,
    Zsh,
    Fish,
}

impl CompletionShell {
    /// Where the shell looks for its script, below a directory such as /usr/share.
    fn path(self) -> &'static str {
        match self {
            CompletionShell::Bash => "bash-completion/completions/flux",
            CompletionShell::Zsh => "zsh/vendor-completions/_flux",
            CompletionShell::Fish => "fish/vendor_completions.d/flux.fish",
        }
    }

    fn script(self) -> Vec<u8> {
        use clap_complete::Shell::{Bash, Fish, Zsh};
        let mut script = Vec::new();
        clap_complete::generate([Bash, Zsh, Fish][self as usize], &mut tree(), "flux", &mut script);
        script
    }
}

/// Every command that is not hidden, as one tree.
fn tree() -> clap::Command {
    let all = crate::AREAS.iter().copied().flatten();
    let shown: Vec<_> = all.filter(|command| !command.definition().is_hide_set()).collect();
    with_members(OptionsArgs::command(), &shown, "").disable_help_subcommand(true)
}

fn with_members(parent: clap::Command, commands: &[&'static Command], group: &str) -> clap::Command {
    parent.subcommands(members(commands, group).into_iter().map(|(word, commands)| {
        let below = format!("{group}{word} ");
        let own = match commands.iter().find(|command| !command.name.starts_with(&below)) {
            Some(command) => command
                .definition()
                .name(word)
                .bin_name(clap::builder::Resettable::Reset),
            None => {
                let words: Vec<_> = members(&commands, &below).into_keys().collect();
                clap::Command::new(word)
                    .about(words.join(", "))
                    .subcommand_required(true)
            }
        };
        with_members(own, &commands, &below)
    }))
}

/// Print the script with which a shell completes commands and options
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  source <(flux completions bash)\n  flux completions fish | source")]
pub struct Completions {
    /// The shell
    shell: CompletionShell,
}

impl Run for Completions {
    fn run(self) -> Result<ExitCode> {
        io::stdout().write_all(&self.shell.script())?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Write the manual pages, and the completions for bash, zsh and fish
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux generate ~/.local/share; man flux-run")]
pub struct Generate {
    /// A directory such as /usr/share; the files go to man/man1 and to the shells' own places below it
    directory: PathBuf,
}

impl Run for Generate {
    fn run(self) -> Result<ExitCode> {
        for shell in [CompletionShell::Bash, CompletionShell::Zsh, CompletionShell::Fish] {
            write(&self.directory.join(shell.path()), &shell.script())?;
        }
        let mut tree = tree();
        tree.build();
        let mut commands = vec![&tree];
        while let Some(command) = commands.pop() {
            let path = self.directory.join(format!("man/man1/{}.1", manual::title(command)));
            write(&path, &manual::page(command)?)?;
            commands.extend(command.get_subcommands());
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn write(path: &Path, content: &[u8]) -> Result<()> {
    let written = path
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, content));
    written.with_context(|| format!("cannot write {}", path.display()))
}
