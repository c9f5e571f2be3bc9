// SPDX-License-Identifier: MPL-2.0
//! The table of settings. docs/reference/peer-settings.md shows the same rows, and a test keeps the two equal.

use super::SettingKind::{self, Attribute, ConfigKey, ShellOption};
use super::{PeerSetting, Treatment};

const ANY: &[&str] = &[];
const OFF: &[&str] = &["0", "false", "off", "none"];
/// A table with no keys, or none left.
const EMPTY: &[&str] = &["{}"];
const NO_ARGUMENTS: &[&str] = &["[]"];

const fn silent(kind: SettingKind, name: &'static str, values: &'static [&'static str]) -> PeerSetting {
    PeerSetting {
        kind,
        name,
        values,
        treatment: Treatment::Silent,
        reason: "",
    }
}

const fn warn(kind: SettingKind, name: &'static str, reason: &'static str) -> PeerSetting {
    PeerSetting {
        kind,
        name,
        values: ANY,
        treatment: Treatment::Warn,
        reason,
    }
}

const fn refuse(kind: SettingKind, name: &'static str, reason: &'static str) -> PeerSetting {
    PeerSetting {
        kind,
        name,
        values: ANY,
        treatment: Treatment::Refuse,
        reason,
    }
}

const NO_ARCHIVE: &str = "finished jobs stay in the store, and `flux usage` reads them";
const NO_SQLITE: &str = "the store is no SQLite database";
const STOPS_AT_ERROR: &str = "the scripts of a hook run only until one fails";
const NO_UNITS: &str = "jobs get cgroups without systemd; see [exec.cgroup]";
const NO_SHELL_PROCESS: &str = "a job has no shell process to wait for";
const NO_WORKERS: &str = "jobs are checked in the broker, with no workers";
const NO_INGEST_PLUGINS: &str = "queue defaults are always applied; a site's own rules go in job-manager.plugins";
const NO_ZMQ_TUNING: &str = "libzmq is not tuned or traced from outside";
const NO_RC_SCRIPTS: &str = "there are no rc scripts; use the initial program, or `flux module load`";
const NO_SHELL_PLUGINS: &str = "the shell loads no Lua or C plug-ins";
const NO_SYSLOG: &str = "the log goes to standard error, and to log-filename";
const NO_LIBRARY_CACHE: &str = "tasks load their libraries from the file system";
const NO_OUTPUT_TUNING: &str = "the flow of output is not tuned from outside";
const NO_MATCH_TUNING: &str = "the matcher needs no tuning for speed";
const NO_GRAPH_FILE: &str = "the inventory comes from [resource]; give a graph as resource.scheduling";
const NO_COPROCESSES: &str = "start helpers with `flux job exec`, or from the job's own script";

/// Rows are tried from the top. So a row for some values stands above the row for all others, and a table's keys stand
/// above the row that removes the emptied table.
pub const SETTINGS: &[PeerSetting] = &[
    warn(ConfigKey, "archive.dbpath", NO_ARCHIVE),
    warn(ConfigKey, "archive.period", NO_ARCHIVE),
    warn(ConfigKey, "archive.busytimeout", NO_ARCHIVE),
    silent(ConfigKey, "archive", EMPTY),
    warn(ConfigKey, "content-sqlite.journal_mode", NO_SQLITE),
    warn(ConfigKey, "content-sqlite.synchronous", NO_SQLITE),
    warn(ConfigKey, "content-sqlite.max_checkpoints", NO_SQLITE),
    silent(ConfigKey, "content-sqlite", EMPTY),
    silent(ConfigKey, "exec.service", &["rexec"]),
    warn(ConfigKey, "exec.service", NO_UNITS),
    warn(ConfigKey, "exec.method", "there is one way to launch jobs"),
    warn(ConfigKey, "exec.shell-exit-timeout", NO_SHELL_PROCESS),
    warn(ConfigKey, "exec.barrier-timeout", NO_SHELL_PROCESS),
    silent(ConfigKey, "exec.sdexec-constrain-resources", OFF),
    warn(
        ConfigKey,
        "exec.sdexec-constrain-resources",
        "a guest's job is always held to its cores and GPUs",
    ),
    silent(ConfigKey, "exec.sdexec-properties", EMPTY),
    refuse(
        ConfigKey,
        "exec.sdexec-properties",
        "limit memory with exec.cgroup.memory-per-core",
    ),
    warn(ConfigKey, "exec.sdexec-stop-timer-sec", NO_UNITS),
    warn(ConfigKey, "exec.sdexec-stop-timer-signal", NO_UNITS),
    refuse(
        ConfigKey,
        "fake-resources.amend-r",
        "describe the graph with resource.scheduling",
    ),
    warn(
        ConfigKey,
        "heartbeat.warn_thresh",
        "a silent broker is reported after tbon.torpid_max",
    ),
    warn(ConfigKey, "ingest.batch-count", NO_WORKERS),
    warn(ConfigKey, "ingest.buffer-size", NO_WORKERS),
    silent(ConfigKey, "ingest.frobnicator.disable", OFF),
    refuse(ConfigKey, "ingest.frobnicator.disable", NO_INGEST_PLUGINS),
    silent(
        ConfigKey,
        "ingest.frobnicator.plugins",
        &[r#"["defaults","constraints"]"#, r#"["constraints","defaults"]"#],
    ),
    refuse(ConfigKey, "ingest.frobnicator.plugins", NO_INGEST_PLUGINS),
    silent(ConfigKey, "ingest.frobnicator.args", NO_ARGUMENTS),
    refuse(ConfigKey, "ingest.frobnicator.args", NO_INGEST_PLUGINS),
    silent(ConfigKey, "ingest.frobnicator", EMPTY),
    silent(ConfigKey, "ingest.validator.args", NO_ARGUMENTS),
    refuse(
        ConfigKey,
        "ingest.validator.args",
        "use the keys of [ingest.validator.require-instance]",
    ),
    warn(
        ConfigKey,
        "job-list.max_comparisons",
        "the work of a listing is not tuned from outside",
    ),
    silent(ConfigKey, "job-list", EMPTY),
    silent(ConfigKey, "job-manager.prolog.exit-on-first-error", &["true"]),
    refuse(ConfigKey, "job-manager.prolog.exit-on-first-error", STOPS_AT_ERROR),
    silent(ConfigKey, "job-manager.epilog.exit-on-first-error", &["true"]),
    refuse(ConfigKey, "job-manager.epilog.exit-on-first-error", STOPS_AT_ERROR),
    silent(ConfigKey, "job-manager.housekeeping.exit-on-first-error", &["true"]),
    refuse(
        ConfigKey,
        "job-manager.housekeeping.exit-on-first-error",
        STOPS_AT_ERROR,
    ),
    warn(
        ConfigKey,
        "job-manager.housekeeping.use-systemd-unit",
        "hooks run without systemd",
    ),
    warn(
        ConfigKey,
        "job-manager.perilog.log-ignore",
        "no line of a hook's output is filtered",
    ),
    silent(ConfigKey, "job-manager.perilog", EMPTY),
    silent(ConfigKey, "kvs.gc-threshold", ANY),
    refuse(
        ConfigKey,
        "sched-fluxion-qmanager.queues",
        "name the queues in [queues]",
    ),
    warn(
        ConfigKey,
        "sched-fluxion-qmanager.verbose",
        "`flux job explain` says why a job waits",
    ),
    warn(
        ConfigKey,
        "sched-fluxion-resource.load-allowlist",
        "every type of the inventory can be asked for",
    ),
    refuse(ConfigKey, "sched-fluxion-resource.load-file", NO_GRAPH_FILE),
    silent(ConfigKey, "sched-fluxion-resource.load-format", &["rv1exec"]),
    warn(ConfigKey, "sched-fluxion-resource.load-format", NO_GRAPH_FILE),
    PeerSetting {
        values: &["jgf", "jgf_shorthand", "rlite", "simple", "pretty_simple"],
        ..refuse(
            ConfigKey,
            "sched-fluxion-resource.match-format",
            "a job's resources are always written as R; use rv1",
        )
    },
    PeerSetting {
        values: &["locality", "variation"],
        ..refuse(
            ConfigKey,
            "sched-fluxion-resource.match-policy",
            "use sched.match-policy, such as compact",
        )
    },
    warn(ConfigKey, "sched-fluxion-resource.prune-filters", NO_MATCH_TUNING),
    warn(ConfigKey, "sched-fluxion-resource.reserve-vtx-vec", NO_MATCH_TUNING),
    silent(ConfigKey, "sched-fluxion-resource.subsystems", &["containment"]),
    warn(
        ConfigKey,
        "sched-fluxion-resource.subsystems",
        "every subsystem of the graph is matched",
    ),
    silent(ConfigKey, "sched-fluxion-resource.traverser", &["simple"]),
    refuse(
        ConfigKey,
        "sched-fluxion-resource.traverser",
        "a request cannot offer a choice of slots",
    ),
    silent(ConfigKey, "sched-fluxion-resource.update-interval", &["0"]),
    warn(
        ConfigKey,
        "sched-fluxion-resource.update-interval",
        "the status of resources is never cached",
    ),
    silent(ConfigKey, "sdexec.mapper", &["flux.sdexec.map.HwlocMapper"]),
    refuse(ConfigKey, "sdexec.mapper", NO_UNITS),
    warn(ConfigKey, "sdexec.mapper-searchpath", NO_UNITS),
    silent(ConfigKey, "sdexec", EMPTY),
    silent(ConfigKey, "systemd.enable", OFF),
    warn(ConfigKey, "systemd.enable", NO_UNITS),
    silent(ConfigKey, "systemd.sdbus-debug", OFF),
    warn(ConfigKey, "systemd.sdbus-debug", NO_UNITS),
    silent(ConfigKey, "systemd.sdexec-debug", OFF),
    warn(ConfigKey, "systemd.sdexec-debug", NO_UNITS),
    silent(ConfigKey, "systemd", EMPTY),
    silent(ConfigKey, "tbon.child_rcvhwm", &["0"]),
    warn(ConfigKey, "tbon.child_rcvhwm", NO_ZMQ_TUNING),
    silent(ConfigKey, "tbon.zmq_io_threads", &["1"]),
    warn(ConfigKey, "tbon.zmq_io_threads", NO_ZMQ_TUNING),
    silent(ConfigKey, "tbon.zmqdebug", &["0"]),
    warn(ConfigKey, "tbon.zmqdebug", NO_ZMQ_TUNING),
    silent(Attribute, "broker.rc1_path", &["flux modprobe rc1"]),
    refuse(Attribute, "broker.rc1_path", NO_RC_SCRIPTS),
    warn(
        Attribute,
        "broker.rc2_pgrp",
        "the initial program's process group is not chosen from outside",
    ),
    silent(Attribute, "broker.rc3_path", &["flux modprobe rc3"]),
    refuse(Attribute, "broker.rc3_path", NO_RC_SCRIPTS),
    warn(
        Attribute,
        "broker.sd-stop-timeout",
        "the unit's own TimeoutStopSec holds",
    ),
    warn(
        Attribute,
        "broker.unload-builtins-timeout",
        "built-in modules are always waited for",
    ),
    refuse(Attribute, "conf.shell_initrc", NO_SHELL_PLUGINS),
    refuse(Attribute, "conf.shell_pluginpath", NO_SHELL_PLUGINS),
    silent(
        Attribute,
        "content.backing-module",
        &["content-sqlite", "content-files"],
    ),
    warn(Attribute, "content.backing-module", "there is one store"),
    // The broker refuses a directory that holds a crontab.
    silent(Attribute, "cron.directory", ANY),
    refuse(
        Attribute,
        "hostlist",
        "name the hosts with [bootstrap], or with --test-hosts",
    ),
    silent(Attribute, "log-syslog-enable", &["0"]),
    warn(Attribute, "log-syslog-enable", NO_SYSLOG),
    warn(Attribute, "log-syslog-level", NO_SYSLOG),
    silent(Attribute, "tbon.child_rcvhwm", &["0"]),
    warn(Attribute, "tbon.child_rcvhwm", NO_ZMQ_TUNING),
    silent(Attribute, "tbon.zmq_io_threads", &["1"]),
    warn(Attribute, "tbon.zmq_io_threads", NO_ZMQ_TUNING),
    silent(Attribute, "tbon.zmqdebug", &["0"]),
    warn(Attribute, "tbon.zmqdebug", NO_ZMQ_TUNING),
    refuse(ShellOption, "coprocess", NO_COPROCESSES),
    warn(ShellOption, "coprocess-kill-timeout", NO_COPROCESSES),
    refuse(ShellOption, "cray-pals", "MPI programs start through PMI-1"),
    silent(ShellOption, "fastload", OFF),
    warn(ShellOption, "fastload", NO_LIBRARY_CACHE),
    refuse(ShellOption, "hwloc.restrict", "no topology file is written"),
    warn(ShellOption, "hwloc.xmlfile", "tasks find the topology themselves"),
    silent(ShellOption, "hwloc", EMPTY),
    refuse(ShellOption, "initrc", NO_SHELL_PLUGINS),
    silent(ShellOption, "mpibind", OFF),
    warn(
        ShellOption,
        "mpibind",
        "bind tasks with -o cpu-affinity=per-task and -o gpu-affinity=per-task",
    ),
    silent(ShellOption, "nosetpgrp", OFF),
    refuse(ShellOption, "nosetpgrp", "each task has a process group of its own"),
    warn(ShellOption, "output.client.hwm", NO_OUTPUT_TUNING),
    warn(ShellOption, "output.client.lwm", NO_OUTPUT_TUNING),
    silent(ShellOption, "output.client", EMPTY),
    warn(
        ShellOption,
        "pmi-simple.exchange.k",
        "keys are exchanged along the tree of brokers",
    ),
    silent(ShellOption, "pmi-simple.exchange", EMPTY),
    refuse(
        ShellOption,
        "rexec.sign-required",
        "the owner's requests are not signed",
    ),
    warn(
        ShellOption,
        "rexec-shutdown-timeout",
        "commands of `flux job exec` end with the job",
    ),
    silent(ShellOption, "spindle.level", OFF),
    silent(ShellOption, "spindle", &["0", "false", "off", "none", "{}"]),
    warn(ShellOption, "spindle", NO_LIBRARY_CACHE),
    refuse(ShellOption, "stage-in", "send small files with --add-file"),
    refuse(
        ShellOption,
        "stop-tasks-in-exec",
        "there is no MPIR interface for debuggers",
    ),
    silent(ShellOption, "sysmon", OFF),
    warn(ShellOption, "sysmon", "the use of memory and processors is not logged"),
    refuse(ShellOption, "userrc", NO_SHELL_PLUGINS),
];
