// SPDX-License-Identifier: MPL-2.0
//! Works out from the environment whether a launcher has started this broker, and how it can be reached.
//!
//! Variables are inherited, so they may be those of a launcher further out, or of one that started only a shell.

use std::io::{self, IsTerminal};
use std::os::unix::fs::FileTypeExt;
use std::{env, fs, process};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// The broker is alone.
    None,
    Pmi,
    Pmix,
    /// `srun` has started several brokers, and offers them neither.
    SlurmWithoutPmi,
    /// Another launcher has done so.
    Unreachable,
}

/// The facts about this process that tell its launcher.
struct ProcessFacts<V> {
    /// Looks up a variable of the environment.
    variable: V,
    pid: u32,
    /// Whether `PMI_FD` names an open socket.
    has_pmi_socket: bool,
    /// Whether an interactive shell may have started it: it leads a process group, and reads from a terminal.
    is_typed: bool,
}

pub fn detect() -> Launcher {
    let is_socket = |fd| fs::metadata(format!("/proc/self/fd/{fd}")).is_ok_and(|file| file.file_type().is_socket());
    let facts = ProcessFacts {
        variable: |name: &str| env::var_os(name).map(|value| value.to_string_lossy().into_owned()),
        pid: process::id(),
        has_pmi_socket: env::var("PMI_FD").is_ok_and(is_socket),
        is_typed: io::stdin().is_terminal() && rustix::process::getpgrp() == rustix::process::getpid(),
    };
    facts.launcher()
}

impl<V: Fn(&str) -> Option<String>> ProcessFacts<V> {
    fn launcher(&self) -> Launcher {
        let namespace = self.pmix_namespace();
        // mpirun closes the socket of a launcher that is further out, but passes its variables on.
        if self.has("PMI_FD") && (self.has_pmi_socket || namespace.is_none()) {
            return Launcher::Pmi;
        }
        let is_slurm_task = self.number("SLURM_TASK_PID") == Some(self.pid);
        // A lone broker has no use for PMIx. It does not connect, since a launcher may admit a rank only once.
        match namespace {
            Some(name) if name.starts_with("slurm.") => {
                // Under `srun -n4 --pty bash`, nobody starts brokers in the other three tasks.
                let is_by_hand = self.is_typed && !is_slurm_task;
                if is_by_hand || self.number("SLURM_STEP_NUM_TASKS") == Some(1) {
                    Launcher::None
                } else {
                    Launcher::Pmix
                }
            }
            Some(_) if self.number("OMPI_COMM_WORLD_SIZE") == Some(1) => Launcher::None,
            Some(_) => Launcher::Pmix,
            None if is_slurm_task && self.number("SLURM_STEP_NUM_TASKS") > Some(1) => Launcher::SlurmWithoutPmi,
            None if self.is_one_of_several_ranks() => Launcher::Unreachable,
            None => Launcher::None,
        }
    }

    /// The name of the launcher's job, if it runs a PMIx server.
    fn pmix_namespace(&self) -> Option<String> {
        // A server gives its address once for each version of the protocol, and all since 2.1 know this one.
        (self.variable)("PMIX_NAMESPACE").filter(|_| self.has("PMIX_RANK") && self.has("PMIX_SERVER_URI21"))
    }

    /// Whether a launcher that offers no PMI-1 socket has started other processes too.
    fn is_one_of_several_ranks(&self) -> bool {
        let is_several = |name| self.number(name) > Some(1);
        // A task of a Flux job that has removed PMI_FD wants an instance of its own.
        let is_from_flux = self.number("PMI_SIZE") == self.number("FLUX_JOB_SIZE") && !self.has("PALS_RANKID");
        is_several("OMPI_COMM_WORLD_SIZE")
            || (is_several("PMI_SIZE") && !is_from_flux)
            || is_several("PALS_LOCAL_SIZE")
            || self.number("PALS_RANKID") > Some(0)
            // Hydra with `-pmi-port` gives each process its rank, but not the size.
            || (self.has("PMI_PORT") && (is_several("MPI_LOCALNRANKS") || self.number("PMI_ID") > Some(0)))
    }

    fn has(&self, name: &str) -> bool {
        (self.variable)(name).is_some()
    }

    fn number(&self, name: &str) -> Option<u32> {
        (self.variable)(name)?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MPIRUN: &str = "PMIX_NAMESPACE=prterun-n0-9@1 PMIX_RANK=0 PMIX_SERVER_URI21=x";
    const SRUN: &str = "PMIX_NAMESPACE=slurm.pmix.7.0 PMIX_RANK=0 PMIX_SERVER_URI21=x";

    /// The launcher of process 42. Besides variables, `words` may have `socket` and `typed`.
    fn launcher(words: &str) -> Launcher {
        let value = |name: &str| {
            let mut variables = words.split(' ').filter_map(|word| word.split_once('='));
            Some(variables.find(|(other, _)| *other == name)?.1.to_owned())
        };
        let facts = ProcessFacts {
            variable: value,
            pid: 42,
            has_pmi_socket: words.contains("socket"),
            is_typed: words.contains("typed"),
        };
        facts.launcher()
    }

    #[test]
    fn the_innermost_launcher_counts() {
        assert_eq!(launcher(&format!("{MPIRUN} PMI_FD=3 socket")), Launcher::Pmi);
        assert_eq!(launcher(&format!("{MPIRUN} PMI_FD=18")), Launcher::Pmix);
        assert_eq!(launcher(&format!("{MPIRUN} SLURM_STEP_NUM_TASKS=1")), Launcher::Pmix);
        assert_eq!(launcher(&format!("{SRUN} OMPI_COMM_WORLD_SIZE=1")), Launcher::Pmix);
    }

    #[test]
    fn a_broker_that_is_alone_does_not_use_pmix() {
        assert_eq!(launcher(&format!("{MPIRUN} OMPI_COMM_WORLD_SIZE=1")), Launcher::None);
        assert_eq!(launcher(&format!("{SRUN} SLURM_STEP_NUM_TASKS=1")), Launcher::None);
        let step = format!("{SRUN} SLURM_STEP_NUM_TASKS=4");
        assert_eq!(launcher(&format!("{step} SLURM_TASK_PID=41 typed")), Launcher::None);
        assert_eq!(launcher(&format!("{step} SLURM_TASK_PID=42 typed")), Launcher::Pmix);
        assert_eq!(launcher(&format!("{step} SLURM_TASK_PID=41")), Launcher::Pmix);
    }

    #[test]
    fn several_ranks_without_a_way_to_meet_are_noticed() {
        for words in [
            "OMPI_COMM_WORLD_SIZE=2",
            "PMI_SIZE=2",
            "PMI_SIZE=2 FLUX_JOB_SIZE=2 PALS_RANKID=0",
            "PALS_RANKID=1",
            "PALS_RANKID=0 PALS_LOCAL_SIZE=2",
            "PMI_PORT=n0:9 PMI_ID=1",
        ] {
            assert_eq!(launcher(words), Launcher::Unreachable, "{words}");
        }
        for words in ["", "PMI_SIZE=1", "PMI_SIZE=2 FLUX_JOB_SIZE=2", "SLURM_STEP_NUM_TASKS=2"] {
            assert_eq!(launcher(words), Launcher::None, "{words}");
        }
        assert_eq!(
            launcher("SLURM_STEP_NUM_TASKS=2 SLURM_TASK_PID=42"),
            Launcher::SlurmWithoutPmi
        );
    }
}
