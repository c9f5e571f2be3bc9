// SPDX-License-Identifier: MPL-2.0
//! Whether a running bash script has a trap for a signal.
//!
//! The kernel tells which signals a process catches. But a bash with an EXIT trap catches every fatal signal, only to
//! run that trap and die, and it can't be asked for its traps from outside. So they are looked for in its text.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use ferroflux_sys::reap;
use ferroflux_sys::signal::{self, Handlers};

/// The most sourced files that are read, which also ends a cycle of them.
const MAX_SOURCED_FILES: usize = 64;
/// A script may have data appended to it. Its commands are looked for only this far.
const MAX_SCRIPT_BYTES: u64 = 1 << 20;

/// Whether a process is a bash that catches every fatal signal. No script traps SIGSYS by itself.
pub(super) fn has_exit_trap(pid: u32, handlers: Handlers) -> bool {
    let is_bash = |program: PathBuf| program.ends_with("bash");
    handlers.contains(libc::SIGSYS) && fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(is_bash)
}

/// Whether the script of a bash, or a file that it sources, seems to trap a signal.
pub(super) fn may_trap(pid: u32, signum: i32) -> bool {
    // Bash keeps the file of its script open as descriptor 255. Without one, the script is the argument of `-c`.
    let script = read_script(Path::new(&format!("/proc/{pid}/fd/255")))
        .or_else(|| arguments(pid).into_iter().skip(1).find(|word| !word.starts_with(b"-")))
        .unwrap_or_default();
    let words = split_words(&script);
    if names_signal(&words, signum) {
        return true;
    }
    let mut unread = sourced_names(&words);
    for _ in 0..MAX_SOURCED_FILES {
        let Some(name) = unread.pop() else { break };
        let Some(text) = sourced_path(pid, &name).and_then(|path| read_script(&path)) else {
            continue;
        };
        let words = split_words(&text);
        // A file that only sets up an environment may well have a word such as TERM.
        if words.iter().any(|word| word == "trap") && names_signal(&words, signum) {
            return true;
        }
        unread.extend(sourced_names(&words));
    }
    false
}

/// The command line of a process.
pub(super) fn arguments(pid: u32) -> Vec<Vec<u8>> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    line.split(|byte| *byte == 0).map(<[u8]>::to_vec).collect()
}

fn read_script(path: &Path) -> Option<Vec<u8>> {
    if !path.is_file() {
        return None;
    }
    let mut text = Vec::new();
    File::open(path)
        .ok()?
        .take(MAX_SCRIPT_BYTES)
        .read_to_end(&mut text)
        .ok()?;
    Some(text)
}

/// The words of a script, without its comments, its quotes and the semicolons that end its commands.
fn split_words(script: &[u8]) -> Vec<String> {
    let script = String::from_utf8_lossy(script);
    // An apostrophe in a here-document looks like a quote that is never closed. Then each line is split by itself.
    let split_line =
        |line: &str| shlex::split(line).unwrap_or_else(|| line.split_whitespace().map(Into::into).collect());
    let words = shlex::split(&script).unwrap_or_else(|| script.lines().flat_map(split_line).collect());
    words.iter().map(|word| word.trim_end_matches(';').to_owned()).collect()
}

/// Whether the words of a script name a signal as `trap` takes it, or assign its name to a variable.
fn names_signal(words: &[String], signum: i32) -> bool {
    let is_name = |word: &str| {
        // The value of an option, as in `flux run --signal=USR1`, is meant for another program.
        let assigned = word.split_once('=').filter(|_| !word.starts_with('-'));
        let name = assigned.map_or(word, |(_, value)| value);
        signal::parse(name) == Ok(signum) && name.parse::<i32>().is_err()
    };
    // A number means a signal only in the list that follows `trap ACTION`.
    let is_trap_by_number = |start: usize| {
        let mut signals = words.iter().skip(start + 2).map_while(|word| match word.as_str() {
            "0" | "EXIT" | "ERR" => Some(0),
            other => signal::parse(other).ok(),
        });
        words[start] == "trap" && signals.any(|number| number == signum)
    };
    words.iter().any(|word| is_name(word)) || (0..words.len()).any(is_trap_by_number)
}

fn sourced_names(words: &[String]) -> Vec<String> {
    let commands = words.windows(2).filter(|pair| pair[0] == "source" || pair[0] == ".");
    commands.map(|pair| pair[1].clone()).collect()
}

/// Where a name such as `lib.sh`, `~/lib.sh` or `$PROJECT/lib.sh` leads. Only the variables that the script was started
/// with are known.
fn sourced_path(pid: u32, name: &str) -> Option<PathBuf> {
    let mut parts = Vec::new();
    for part in name.split('/') {
        let variable = if part == "~" {
            Some("HOME")
        } else {
            part.strip_prefix('$')
        };
        parts.push(match variable {
            Some(variable) => {
                String::from_utf8(reap::initial_variable(pid, variable.trim_matches(['{', '}']))?).ok()?
            }
            None => part.to_owned(),
        });
    }
    Some(Path::new(&format!("/proc/{pid}/cwd")).join(parts.join("/")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_script_that_names_the_signal_may_trap_it() {
        let names_usr1 = |script: &str| names_signal(&split_words(script.as_bytes()), libc::SIGUSR1);
        for script in [
            "trap save USR1",
            "trap 'a\nb' TERM SIGUSR1; wait",
            "trap save 0 15 10",
            "warning=USR1; trap save $warning",
            "cat <<END\nit's late\nEND\ntrap '\nsave\n' USR1",
        ] {
            assert!(names_usr1(script), "{script}");
        }
        for script in [
            "#flux: --signal USR1\ntrap tidy EXIT\nsleep 10",
            "flux run --signal=USR1 sh -c 'trap save USR1; wait'",
            "#flux: --signal USR1\ntrap tidy EXIT\ncat <<END\nit's late\nEND",
        ] {
            assert!(!names_usr1(script), "{script}");
        }
    }
}
