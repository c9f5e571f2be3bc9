// SPDX-License-Identifier: MPL-2.0
//! Which brokers are away but expected back.
//!
//! A broker that is missing for less than `exec.node-timeout` keeps its jobs, so the scheduler plans with its node too.
//! Otherwise a wide job would lose its reservation whenever one node is slow to rejoin.

use std::time::Duration;

use ferroflux_format::{Idset, Timestamp};
use ferroflux_service::{Config, Setup, Timer};

use super::{Cx, ResourceService};
use crate::exec::NodeTimeout;

pub struct Absences {
    timeout_setting: NodeTimeout,
    timeout: Duration,
    /// The brokers that can't run a job, grouped by when they were first missed: the earliest first.
    missing: Vec<(Timestamp, Idset)>,
    /// The next moment at which some are given up, with its timer.
    next_deadline: Option<(Timestamp, Timer)>,
}

impl Absences {
    pub fn new(setup: &Setup) -> Absences {
        let timeout_setting = NodeTimeout::new(setup);
        Absences {
            timeout_setting,
            timeout: timeout_setting.configured(&setup.config),
            missing: Vec::new(),
            next_deadline: None,
        }
    }

    pub fn configure(&mut self, config: &Config) {
        self.timeout = self.timeout_setting.configured(config);
    }

    /// Records the brokers that are missing now, and returns those of them that are still expected.
    pub fn update(&mut self, missing: &Idset, cx: &mut Cx) -> Idset {
        let mut newly_missing = missing.clone();
        for (_, ranks) in &mut self.missing {
            *ranks = ranks.intersection(missing);
            newly_missing.remove_all(ranks);
        }
        self.missing.push((cx.now(), newly_missing));
        self.missing.retain(|(_, ranks)| !ranks.is_empty());

        let (mut expected, mut deadline) = (Idset::new(), Timestamp::MAX);
        for (since, ranks) in &self.missing {
            if *since + self.timeout > cx.now() {
                expected.insert_all(ranks);
                deadline = deadline.min(*since + self.timeout);
            }
        }
        if let Some((_, timer)) = self.next_deadline.take_if(|(time, _)| *time != deadline) {
            cx.cancel(timer);
        }
        if self.next_deadline.is_none() && deadline < Timestamp::MAX {
            let timer = cx.at(deadline, |service: &mut ResourceService, cx| {
                service.absences.next_deadline = None;
                service.announce(cx);
            });
            self.next_deadline = Some((deadline, timer));
        }
        expected
    }
}
