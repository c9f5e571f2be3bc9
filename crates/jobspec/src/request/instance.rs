// SPDX-License-Identifier: MPL-2.0
//! A job that is an instance of its own: one `flux broker` on each of its nodes.

use serde::Deserialize;
use serde_json::Value;

use super::set;
use crate::{ByteString, File, Files, Jobspec};

/// The settings of a nested instance, as `flux batch` and `flux alloc` start one.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NestedInstance {
    /// The path of the `flux` command, if the job's `PATH` does not lead to it.
    pub flux: Option<ByteString>,
    /// Options of `flux broker`.
    pub broker_options: Vec<ByteString>,
    /// The instance's configuration.
    pub config: Option<Value>,
    /// A script to run as the initial program. It travels with the job, and the request's command is its arguments.
    pub script: Option<ByteString>,
    /// With no script and no command: run until shut down, rather than start an interactive shell.
    pub background: bool,
}

impl NestedInstance {
    /// The name of the script in the job's temporary directory (RFC 14).
    pub const SCRIPT: &str = "script";
    /// The name of the configuration there.
    pub const CONFIG: &str = "conf.json";

    pub(super) fn add_files(&self, files: &mut Files) {
        if let Some(script) = &self.script {
            files.insert(Self::SCRIPT.to_owned(), File::regular(&script.to_bytes(), 0o700));
        }
        if let Some(config) = &self.config {
            files.insert(Self::CONFIG.to_owned(), File::json(config.clone(), 0o600));
        }
    }

    /// The command of a broker whose initial program is `program`.
    pub(super) fn broker_command(self, program: Vec<ByteString>) -> Vec<ByteString> {
        let mut command = vec![self.flux.unwrap_or_else(|| "flux".into()), "broker".into()];
        command.extend(self.broker_options);
        if self.config.is_some() {
            command.push(ByteString::from_encoded(format!("-c{{{{tmpdir}}}}/{}", Self::CONFIG)));
        }
        if self.script.is_some() {
            command.push(ByteString::from_encoded(format!("{{{{tmpdir}}}}/{}", Self::SCRIPT)));
        } else if program.is_empty() && self.background {
            command.push("-Sbroker.rc2_none=1".into());
        } else if program.first().is_some_and(|word| word.as_str().starts_with('-')) {
            // The broker would take the program for one of its own options.
            command.push("--".into());
        }
        command.extend(program);
        command
    }

    /// Brokers are no MPI program, and may exit long after one another.
    pub(super) fn run_one_broker_per_node(jobspec: &mut Jobspec) {
        jobspec.tasks.truncate(1);
        for (option, value) in [("per-resource.type", "node"), ("mpi", "none"), ("exit-timeout", "none")] {
            set(&mut jobspec.attributes.system.shell.options, option, value);
        }
    }
}
