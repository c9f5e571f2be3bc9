// SPDX-License-Identifier: MPL-2.0
//! The state in which a spawned process starts.

use std::fs;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use ferroflux_format::Idset;

use super::*;
use crate::affinity::CpuMask;
use crate::limits::LimitKind;

fn script(text: &str) -> Strings {
    Strings::from_iter(["sh", "-c", text])
}

fn output(command: Command<'_>) -> String {
    let (mut reader, writer) = io::pipe().unwrap();
    let child = Command {
        descriptors: &[(writer.as_fd(), 1)],
        ..command
    }
    .spawn()
    .unwrap();
    drop(writer);
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert!(child.wait().unwrap().success());
    text
}

#[test]
fn the_child_gets_its_directory_limits_mask_and_environment() {
    let mut environment = SpawnEnvironment::inherited();
    environment.set("WORD", "first");
    environment.set("WORD", "second");
    let arguments = script("echo $(pwd) $(ulimit -n) $(umask) $WORD");
    let limits = ["nofile".parse::<LimitKind>().unwrap().current().with_soft(Some(77))];
    let command = Command::new(&arguments, &environment);
    let command = Command {
        directory: Some(Path::new("/")),
        limits: &limits,
        umask: Some(0o27),
        ..command
    };
    assert_eq!(output(command), "/ 77 0027 second\n");
}

#[test]
fn the_child_is_bound_and_leads_a_group() {
    let processor = CpuMask::of_this_thread().unwrap().cpus().first().unwrap();
    let only = CpuMask::of(&Idset::single(processor)).unwrap();
    let arguments = script("cat /proc/$$/status; test $(cut -d' ' -f5 /proc/$$/stat) = $$");
    let environment = SpawnEnvironment::inherited();
    let status = output(Command {
        affinity: Some(&only),
        group: ProcessGroup::Own,
        ..Command::new(&arguments, &environment)
    });
    assert!(
        status.contains(&format!("Cpus_allowed_list:\t{processor}\n")),
        "{status}"
    );
}

#[test]
fn ignored_signals_are_reset() {
    // Every Rust program ignores SIGPIPE.
    let child = Command::new(&script("kill -PIPE $$"), &SpawnEnvironment::inherited())
        .spawn()
        .unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGPIPE));
}

#[test]
fn descriptors_may_swap_numbers() {
    let (mut reader, writer) = io::pipe().unwrap();
    let stdout = io::stdout();
    let (arguments, environment) = (script("echo moved"), SpawnEnvironment::inherited());
    let descriptors = [
        (writer.as_fd(), 1),
        (stdout.as_fd(), std::os::fd::AsRawFd::as_raw_fd(&writer)),
    ];
    let child = Command {
        descriptors: &descriptors,
        ..Command::new(&arguments, &environment)
    }
    .spawn()
    .unwrap();
    drop(writer);
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert_eq!((text.as_str(), child.wait().unwrap().code()), ("moved\n", Some(0)));
}

#[test]
fn failures_name_their_cause() {
    let environment = SpawnEnvironment::inherited();
    let failure = |arguments: &[&str], directory: &str| {
        let arguments = Strings::from_iter(arguments);
        let command = Command {
            directory: Some(Path::new(directory)),
            ..Command::new(&arguments, &environment)
        };
        let error = command.spawn().unwrap_err();
        (error.exit_code(), error.to_string())
    };
    assert_eq!(
        failure(&["no-such-program"], "/"),
        (127, "no-such-program: No such file or directory".into())
    );
    assert_eq!(failure(&["/"], "/"), (126, "/: Permission denied".into()));
    assert!(failure(&["true"], "/no/such").1.contains("directory \"/no/such\""));
    assert!(failure(&["echo", "a\0b"], "/").1.contains("NUL"));
    assert_eq!(failure(&[], "/").1, "the command is empty");
}

#[test]
fn a_script_without_an_interpreter_line_is_found_on_the_childs_path() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("plain");
    // Another process writes it: a descriptor open for writing here could leak into a child and make the file busy.
    output(Command::new(
        &script(&format!("echo 'echo ran $1' >{}", path.display())),
        &SpawnEnvironment::inherited(),
    ));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    let mut environment = SpawnEnvironment::default();
    environment.set("PATH", format!("/no/such:{}", directory.path().display()));
    assert_eq!(
        output(Command::new(&Strings::from_iter(["plain", "it"]), &environment)),
        "ran it\n"
    );
}
