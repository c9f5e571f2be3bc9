// SPDX-License-Identifier: MPL-2.0
//! Which limits the nodes at and below this one can't enforce. It is worked out only when someone asks.
//!
//! Anyone may ask, and the question goes to every broker. So callers share one round, and its answer for a while.

use std::mem;
use std::time::Duration;

use ferroflux_format::{Rank, Timestamp, UserId};
use ferroflux_imp::cgroup::{Controller, OwnCgroups};
use ferroflux_service::{Caller, Config, Context, Join, Setup};
use ferroflux_wire::proto::resource::{Unenforced, UnenforcedGet};

use super::topology::TopologyService;

/// How long the brokers below are waited for.
const CHILDREN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long an answer is given again.
const MAX_ANSWER_AGE: Duration = Duration::from_secs(10);

type Cx = Context<TopologyService>;

pub struct Enforcement {
    rank: Rank,
    owner: UserId,
    wanted: WantedLimits,
    /// The answer of the last round, once that is over.
    found: Option<Unenforced>,
    /// When the last round began, which also names it.
    round: Option<Timestamp>,
    /// Whether other limits are wanted than when it began.
    is_outdated: bool,
    waiting: Vec<Caller<UnenforcedGet>>,
}

const ALL: [Controller; 3] = [Controller::Cores, Controller::Memory, Controller::Devices];

/// The limits that the jobs of the owner and of guests should have.
#[derive(Clone, Copy, PartialEq)]
struct WantedLimits {
    owners: &'static [Controller],
    guests: &'static [Controller],
}

impl WantedLimits {
    fn read(config: &Config) -> WantedLimits {
        let owners: &[_] = match config.get("exec.cgroup.owner-jobs").and_then(|value| value.as_str()) {
            Some("all") => &ALL,
            Some("none") => &[],
            _ => &[Controller::Memory],
        };
        WantedLimits {
            owners,
            guests: if config.get("exec.imp").is_some() { &ALL } else { &[] },
        }
    }
}

impl Enforcement {
    pub fn new(setup: &Setup) -> Enforcement {
        Enforcement {
            rank: setup.rank,
            owner: setup.owner,
            wanted: WantedLimits::read(&setup.config),
            found: None,
            round: None,
            is_outdated: false,
            waiting: Vec::new(),
        }
    }

    pub fn configure(&mut self, config: &Config) {
        let wanted = WantedLimits::read(config);
        self.is_outdated |= mem::replace(&mut self.wanted, wanted) != wanted;
    }

    pub fn ask(&mut self, caller: &Caller<UnenforcedGet>, children: Vec<Rank>, has_gpus: bool, cx: &mut Cx) {
        if mem::take(&mut self.is_outdated) || self.round.is_none_or(|began| cx.now().since(began) > MAX_ANSWER_AGE) {
            self.begin_round(children, has_gpus, cx);
        }
        match &self.found {
            Some(found) => cx.reply(caller, found.clone()),
            None => self.waiting.push(caller.clone()),
        }
    }

    fn begin_round(&mut self, children: Vec<Rank>, has_gpus: bool, cx: &mut Cx) {
        let round = Some(cx.now());
        self.round = round;
        self.found = None;
        let mut found = self.check_this_node(has_gpus);
        let join = Join::default();
        for child in children {
            cx.to(child).call(UnenforcedGet, join.branch());
        }
        join.wait_at_most(
            CHILDREN_TIMEOUT,
            cx,
            move |TopologyService { enforcement, .. }, parts, cx| {
                if enforcement.round != round {
                    return;
                }
                for (limit, ranks) in parts.into_iter().flatten().flatten().flat_map(|part| part.limits) {
                    found.limits.entry(limit).or_default().insert_all(&ranks);
                }
                for caller in enforcement.waiting.drain(..) {
                    cx.reply(&caller, found.clone());
                }
                enforcement.found = Some(found);
            },
        );
    }

    fn check_this_node(&self, has_gpus: bool) -> Unenforced {
        let WantedLimits { owners, guests } = self.wanted;
        let mut found = Unenforced::default();
        for (home, wanted, whose) in [
            (OwnCgroups::find(self.owner), owners, "the owner's"),
            (OwnCgroups::of_imp(self.owner), guests, "guests'"),
        ] {
            for &controller in wanted
                .iter()
                .filter(|&&it| !home.enforces(it) && (has_gpus || it != Controller::Devices))
            {
                let what = format!(
                    "the {} of {whose} jobs",
                    ["cores", "memory", "GPUs"][controller as usize]
                );
                found.limits.entry(what).or_default().insert(self.rank.0);
            }
        }
        found
    }
}
