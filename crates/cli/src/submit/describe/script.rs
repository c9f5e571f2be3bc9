// SPDX-License-Identifier: MPL-2.0
//! Notices a batch script that is given to a command other than `flux batch`, which alone reads its directives.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use ferroflux_format::text;
use ferroflux_jobspec::{Jobspec, directives};

use crate::output::warning;

/// Directives come before a script's first command, so they are looked for only this far.
const HEAD_BYTES: u64 = 64 << 10;

/// Checks the programs of the jobs of one command.
pub struct DirectiveCheck {
    has_size: bool,
    last_program: PathBuf,
    has_warned: bool,
}

impl DirectiveCheck {
    /// `has_size` tells whether the command line gives the jobs a size.
    pub fn new(has_size: bool) -> DirectiveCheck {
        DirectiveCheck {
            has_size,
            last_program: PathBuf::new(),
            has_warned: false,
        }
    }

    /// Refuses a job whose program has directives, since it would get one core in place of what they ask for. With a size
    /// on the command line it is only a warning: a batch script may well run itself as its own tasks.
    pub fn check(&mut self, jobspec: &Jobspec) -> Result<()> {
        let program = jobspec.tasks.first().and_then(|task| task.command.first());
        // A name without a slash is looked for on the job's nodes.
        let Some(program) = program.filter(|program| program.as_str().contains('/')) else {
            return Ok(());
        };
        let directory = jobspec
            .attributes
            .system
            .cwd
            .as_ref()
            .map(|cwd| cwd.to_os_string())
            .unwrap_or_default();
        let path = Path::new(&directory).join(program.to_os_string());
        if self.has_warned || path == self.last_program {
            return Ok(());
        }
        if let Some(line) = first_directive(&path) {
            let fact = format!("{program}: line {line} is a directive, which only `flux batch` reads");
            ensure!(
                self.has_size,
                "{fact}: submit it with that, or give the job's size here, as with -n1"
            );
            warning!("flux: warning: {}", text::escape(&fact));
            self.has_warned = true;
        }
        self.last_program = path;
        Ok(())
    }
}

/// The line of a script's first directive. A program that cannot be read here may still exist on the job's nodes.
fn first_directive(path: &Path) -> Option<usize> {
    if !path.is_file() {
        return None;
    }
    let mut head = Vec::new();
    File::open(path).ok()?.take(HEAD_BYTES).read_to_end(&mut head).ok()?;
    if !head.starts_with(b"#!") {
        return None;
    }
    // Only the comments at the top count. A directive further down belongs to a script that this one writes.
    let comments = head
        .split_inclusive(|&byte| byte == b'\n')
        .take_while(|line| line.starts_with(b"#") || line.trim_ascii().is_empty());
    let length = comments.map(<[u8]>::len).sum();
    Some(directives::parse(&head[..length]).ok()?.first()?.line)
}
