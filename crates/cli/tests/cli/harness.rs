// SPDX-License-Identifier: MPL-2.0
//! Runs shell scripts against the `flux` that was just built, each in a directory and an instance of its own.
//!
//! A script runs under `bash -e` with these functions:
//!
//! - `fails COMMAND…` requires a clean refusal, and prints its message.
//! - `event ID NAME` waits for an event of a job.
//! - `field ID NAME` prints a field of `flux jobs`.
//! - `eventually 'COMMAND'` tries until the command succeeds, for conditions that have no event.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use ferroflux_client::Client;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use tempfile::TempDir;

/// Only a test that hangs reaches this.
const PATIENCE: Duration = Duration::from_secs(120);

const PRELUDE: &str = r#"
fails() {
    local code=0
    "$@" 2>&1 >/dev/null || code=$?
    ((code > 0 && code != 101 && code < 124)) || { echo "no clean refusal (exit $code): $*" >&2; return 1; }
}
event() { flux job wait-event -q "$@"; }
field() { flux jobs -no "{$2}" "$1"; }
eventually() { until eval "$1" >/dev/null 2>&1; do sleep 0.02; done; }
export -f fails event field eventually
"#;

/// Runs a script in an instance that has the machine's own resources, and gives its output.
#[track_caller]
pub fn inside(script: &str) -> String {
    Sandbox::new().inside("", script)
}

/// Runs a script with no instance, and gives its output.
#[track_caller]
pub fn outside(script: &str) -> String {
    Sandbox::new().outside(script)
}

/// Runs a script in an instance that was started with these options and this configuration, and gives its output.
#[track_caller]
pub fn configured(options: &str, config: &str, script: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.write("instance.toml", config);
    sandbox.inside(&format!("{options} --config-path=instance.toml"), script)
}

/// Requires that `text` holds each of `parts`, in order.
#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    let mut rest = text;
    for part in parts {
        rest = rest
            .split_once(part)
            .unwrap_or_else(|| panic!("expected {part:?} (in order) in:\n{text}"))
            .1;
    }
}

/// A scratch directory in which scripts run, one after another. Dropping it ends every process that they left.
pub struct Sandbox {
    directory: TempDir,
}

impl Sandbox {
    /// An empty one.
    pub fn new() -> Sandbox {
        Sandbox {
            directory: tempfile::Builder::new().prefix("fft-").tempdir_in("/tmp").unwrap(),
        }
    }

    /// The path of a file in it.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Writes a file in it.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Runs a script under `flux start OPTIONS`. The options are shell words.
    #[track_caller]
    pub fn inside(&self, options: &str, script: &str) -> String {
        self.write(".inside.sh", script);
        self.outside(&format!("exec flux start {options} bash -e .inside.sh"))
    }

    /// Runs a script, requires that it succeeds, and gives its output without the last newline.
    #[track_caller]
    pub fn outside(&self, script: &str) -> String {
        let bin = Path::new(env!("CARGO_BIN_EXE_flux")).parent().unwrap();
        let mut child = Command::new("bash")
            .args(["-ec", &format!("{PRELUDE}{script}")])
            .current_dir(self.directory.path())
            .env_clear()
            .env("PATH", format!("{}:/usr/bin:/bin:/usr/sbin", bin.display()))
            .envs(["HOME", "TMPDIR", "SANDBOX"].map(|name| (name, self.directory.path())))
            .envs([("LANG", "C.UTF-8"), ("FLUX_SSH", "false")])
            .stdin(Stdio::null())
            .stdout(File::create(self.path(".out")).unwrap())
            .stderr(File::create(self.path(".err")).unwrap())
            .process_group(0)
            .spawn()
            .unwrap();
        let exit = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).unwrap();
        if poll(
            &mut [PollFd::new(&exit, PollFlags::IN)],
            Some(&PATIENCE.try_into().unwrap()),
        ) == Ok(0)
        {
            child.kill().unwrap();
        }
        let status = child.wait().unwrap();
        let [out, err] =
            [".out", ".err"].map(|name| String::from_utf8_lossy(&fs::read(self.path(name)).unwrap()).into_owned());
        assert!(
            status.success(),
            "the script ended with {status}\n--- stdout\n{out}--- stderr\n{err}"
        );
        eprint!("{err}");
        out.trim_end_matches('\n').to_owned()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let marker = format!("SANDBOX={}", self.directory.path().display());
        let kill_if_ours = |process: &fs::DirEntry| {
            let environment = fs::read(process.path().join("environ")).unwrap_or_default();
            let pid = process
                .file_name()
                .to_str()
                .and_then(|name| Pid::from_raw(name.parse().ok()?));
            environment
                .split(|&byte| byte == 0)
                .any(|entry| entry == marker.as_bytes())
                && pid.is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok())
        };
        // One that has not been reached yet may start another, as a broker does when its shell host dies.
        while fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter(kill_if_ours)
            .count()
            > 0
        {}
    }
}

/// An instance that runs until it is dropped, for tests that speak to it through the client library.
pub struct Instance {
    sandbox: Sandbox,
    uri: String,
}

impl Instance {
    /// Starts one under `flux start OPTIONS`. The options are shell words.
    #[track_caller]
    pub fn start(options: &str) -> Instance {
        let sandbox = Sandbox::new();
        let program = "sh -c 'echo $FLUX_URI; exec sleep infinity'";
        let uri = sandbox.outside(&format!(
            "read -r uri < <(flux start {options} {program} 2>.log); echo $uri"
        ));
        Instance { sandbox, uri }
    }

    /// A new connection to it.
    pub fn client(&self) -> Client {
        Client::connect_to(&self.uri.parse().unwrap()).unwrap()
    }

    /// Runs a script in it, and gives its output.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.sandbox.outside(&format!("export FLUX_URI={}\n{script}", self.uri))
    }
}
