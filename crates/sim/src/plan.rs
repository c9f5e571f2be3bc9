// SPDX-License-Identifier: MPL-2.0
//! The instance and the jobs that a seed stands for.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_broker::simulated::SimulatedSetup;
use ferroflux_format::{Idset, JobId, Rank, UserId};
use ferroflux_job::AttemptNumber;
use ferroflux_jobspec::{Dependency, Jobspec, Slots};
use ferroflux_service::{Config, Tree};
use serde_json::json;

use crate::dice::Dice;
use crate::machine::modules;

pub const OWNER: UserId = UserId(1000);

/// `job-manager.max-requeues`. It is low, so that some jobs reach it.
pub const MAX_REQUEUES: u16 = 2;

/// The cause that a faulty node gives for a failed launch.
pub const NODE_FAULT: &str = "the run directory is full";

/// The time at the start of a run in which users submit jobs and faults begin.
pub const FAULT_PERIOD: Duration = Duration::from_secs(5);

/// The kind of instance that is run.
#[derive(Clone, Debug)]
pub struct Shape {
    pub size: u32,
    /// The most children of a broker.
    pub fanout: u32,
    /// The cores of each node.
    pub cores: u32,
    /// Whether a launcher starts the brokers together. If not, they are listed under `[bootstrap]`.
    pub is_launched: bool,
    pub quorum: u32,
    pub queue_policy: &'static str,
    /// Whether the store makes checkpoints as it runs.
    pub has_checkpoints: bool,
    /// `exec.node-timeout`, if it is not the default.
    pub node_timeout: Option<Duration>,
    /// The longest that a write and its sync take, in microseconds.
    pub disk_micros: u64,
}

impl Shape {
    /// A launched instance with the default settings.
    pub fn plain(size: u32, fanout: u32) -> Shape {
        Shape {
            size,
            fanout,
            cores: 1,
            is_launched: true,
            quorum: size,
            queue_policy: "easy",
            has_checkpoints: false,
            node_timeout: None,
            disk_micros: 1000,
        }
    }

    pub fn draw(dice: &mut Dice) -> Shape {
        let (size, is_launched) = (dice.pick(&[1, 2, 2, 3, 3, 3, 4, 4, 6]), dice.one_in(4));
        Shape {
            size,
            fanout: dice.pick(&[1, 2, 2, 32]),
            cores: dice.number(1..=3),
            is_launched,
            quorum: if is_launched || dice.one_in(3) { size } else { 1 },
            queue_policy: dice.pick(&["easy", "easy", "easy-shortest", "conservative", "fcfs"]),
            has_checkpoints: dice.one_in(6),
            node_timeout: (!is_launched && dice.one_in(4)).then(|| dice.millis(1000..=4000)),
            disk_micros: dice.pick(&[300, 3_000, 30_000]),
        }
    }

    /// How long a node may be away before its jobs fail, if a fault can last so long.
    pub fn longest_absence(&self) -> Option<Duration> {
        self.node_timeout.or(self.is_launched.then_some(Duration::ZERO))
    }

    /// The settings of the broker of rank 0. The others differ only in their ranks.
    pub fn role(&self) -> SimulatedSetup {
        let hosts = format!("node[{}]", Idset::below(self.size));
        let mut config = json!({
            "resource": {"config": [{"hosts": hosts, "cores": Idset::below(self.cores)}], "noverify": true},
            "sched": {"queue-policy": self.queue_policy},
            "job-manager": {"max-requeues": MAX_REQUEUES},
            "exec": {"kill-timeout": "2s"},
            "tbon": {"torpid_min": "4s", "torpid_max": "7s"},
        });
        if !self.is_launched {
            config["bootstrap"] = json!({"hosts": [{"host": hosts}]});
        }
        if let Some(timeout) = self.node_timeout {
            config["exec"]["node-timeout"] = format!("{}s", timeout.as_secs_f64()).into();
        }
        if self.has_checkpoints {
            config["kvs"] = json!({"checkpoint-period": "3s"});
        }
        let silent = ["log-stderr-level", "log-critical-level", "log-forward-level"].map(|name| (name, "-1".into()));
        let attributes = silent.into_iter().chain([("broker.quorum", self.quorum.to_string())]);
        SimulatedSetup {
            rank: Rank::LEADER,
            tree: Tree::named(&format!("kary:{}", self.fanout), self.size).expect("the name is that of a tree"),
            hosts: Arc::new(hosts.parse().expect("the hosts are a hostlist")),
            is_launched: self.is_launched,
            is_durable: true,
            owner: OWNER,
            attributes: attributes.map(|(name, value)| (name.to_owned(), value)).collect(),
            config: Arc::new(Config::from_json(config).expect("the configuration is a table")),
            specs: modules::specs(),
        }
    }
}

/// The place of a script among those of a run. Each is submitted at most once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ScriptId(pub usize);

impl ScriptId {
    const PREFIX: &str = "script-";

    /// The script that a jobspec runs.
    pub fn named_in(jobspec: &[u8]) -> Option<ScriptId> {
        let (_, rest) = str::from_utf8(jobspec).ok()?.split_once(Self::PREFIX)?;
        rest.split_once('"')?.0.parse().ok().map(ScriptId)
    }
}

/// The request of a job, and the behaviour of its tasks. It has one task on each of its nodes.
#[derive(Clone, Copy, Debug)]
pub struct Script {
    pub slots: Slots,
    pub limit: Option<Duration>,
    /// How long a task works at most.
    pub work: Duration,
    /// How much longer it works in the first attempt. That lets some tasks outlast the lease of a node that is cut off.
    pub extra_first_work: Duration,
    /// The lines that each task writes meanwhile.
    pub lines: u32,
    /// The exit code of task 0. The others succeed.
    pub exit_code: u8,
    /// How many attempts end with that code. Later ones succeed.
    pub failing_attempts: u16,
    /// `--retry`.
    pub retries: u16,
    /// `--retry-delay`.
    pub retry_delay: Duration,
    /// `--requeue`.
    pub requeue: bool,
    /// If the tasks begin with a PMI barrier, how long they take to reach it at least.
    pub barrier: Option<Duration>,
    /// The size of the value that each task puts before that barrier. With 0 it puts none.
    pub pmi_bytes: usize,
    /// A job that must have ended before this one starts.
    pub after: Option<JobId>,
    /// A job whose whole array must have ended before this one starts.
    pub after_array: Option<JobId>,
    /// Whether only `SIGKILL` ends them.
    pub ignores_sigterm: bool,
}

impl Script {
    pub fn draw(shape: &Shape, dice: &mut Dice) -> Script {
        let (nodes, cores) = (dice.number(1..=shape.size).into(), dice.number(1..=shape.cores).into());
        let slots = match dice.number(0..=3) {
            0 => Slots::default(),
            1 => Slots {
                count: dice.number(1..=shape.size * shape.cores).into(),
                ..Slots::default()
            },
            2 => Slots {
                nodes,
                count: nodes,
                cores,
                ..Slots::default()
            },
            _ => Slots {
                nodes,
                count: nodes,
                cores: shape.cores.into(),
                exclusive: true,
                ..Slots::default()
            },
        };
        let work = if dice.one_in(4) {
            dice.millis(1..=50)
        } else {
            dice.millis(200..=3000)
        };
        let (retries, requeue) = (dice.pick(&[0, 0, 0, 0, 1, 2]), dice.one_in(4));
        let is_long = (requeue || retries > 0) && dice.one_in(4);
        let limit = match dice.number(0..=7) {
            _ if is_long => None,
            0 => None,
            1 => Some(work / 3 + Duration::from_millis(1)),
            _ => Some(work + dice.millis(300..=3000)),
        };
        Script {
            slots,
            limit,
            work,
            extra_first_work: if is_long {
                dice.millis(5000..=15_000)
            } else {
                Duration::ZERO
            },
            lines: dice.number(0..=2),
            exit_code: if dice.one_in(4) { dice.number(1..=100) as u8 } else { 0 },
            failing_attempts: dice.number(1..=3) as u16,
            retries,
            retry_delay: if dice.one_in(2) {
                dice.millis(1..=1000)
            } else {
                Duration::ZERO
            },
            requeue,
            barrier: dice.one_in(4).then(|| dice.millis(1..=200)),
            pmi_bytes: 8,
            after: None,
            after_array: None,
            ignores_sigterm: dice.one_in(6),
        }
    }

    /// A short job that needs all of every node.
    pub fn everywhere(shape: &Shape) -> Script {
        let nodes = shape.size.into();
        Script {
            slots: Slots {
                nodes,
                count: nodes,
                cores: shape.cores.into(),
                exclusive: true,
                ..Slots::default()
            },
            limit: None,
            work: Duration::from_millis(10),
            extra_first_work: Duration::ZERO,
            lines: 0,
            exit_code: 0,
            failing_attempts: 0,
            retries: 0,
            retry_delay: Duration::ZERO,
            requeue: false,
            barrier: None,
            pmi_bytes: 0,
            after: None,
            after_array: None,
            ignores_sigterm: false,
        }
    }

    /// The exit code of task 0 in an attempt.
    pub fn exit_code_of(&self, attempt: AttemptNumber) -> u8 {
        if attempt.0 < self.failing_attempts {
            self.exit_code
        } else {
            0
        }
    }

    /// Whether its options let it run again after the instance has cut it short.
    pub fn may_requeue(&self) -> bool {
        self.requeue || self.retries > 0
    }

    pub fn jobspec(&self, id: ScriptId) -> Jobspec {
        let mut jobspec = Jobspec::from_command([format!("{}{}", ScriptId::PREFIX, id.0).as_str()], self.slots);
        jobspec.attributes.system.duration = Some(self.limit.map_or(0.0, |limit| limit.as_secs_f64()));
        if self.retries > 0 {
            jobspec.attributes.system.retry = Some(self.retries);
            jobspec.attributes.system.retry_delay = Some(self.retry_delay.as_secs_f64());
        }
        jobspec.attributes.system.requeue = self.requeue.then_some(true);
        let after = |job: JobId| Dependency {
            scheme: "afterany".into(),
            value: job.0.to_string(),
            options: <_>::default(),
        };
        jobspec.attributes.system.dependencies.extend(self.after.map(after));
        let after_array = self
            .after_array
            .map(|job| Dependency::new("afterany", format!("@{}", job.0)));
        jobspec.attributes.system.dependencies.extend(after_array);
        jobspec
    }
}
