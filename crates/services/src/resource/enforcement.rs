// SPDX-License-Identifier: MPL-2.0
//! Which limits the nodes at and below this one can't enforce. It is worked out only when someone asks.
//!
//! Anyone may ask, and the question goes to every broker. So callers share one round, and its answer for a while.

use std::mem;
use std::time::Duration;

use ferroflux_format::{Rank, Timestamp, UserId};
use ferroflux_imp::cgroup::{Controller, Home};
use ferroflux_service::{Caller, Config, Context, Setup};
use ferroflux_wire::proto::resource::{Unenforced, UnenforcedGet};

use super::topology::TopologyService;

/// How long the brokers below are waited for, and how long an answer is given again.
const PATIENCE: Duration = Duration::from_secs(2);
const FRESH: Duration = Duration::from_secs(10);

type Cx = Context<TopologyService>;

pub struct Enforcement {
    rank: Rank,
    owner: UserId,
    wanted: Wanted,
    found: Unenforced,
    /// When the last round began, which also names it.
    round: Option<Timestamp>,
    /// Whether other limits are wanted than when it began.
    is_outdated: bool,
    outstanding: usize,
    waiting: Vec<Caller<UnenforcedGet>>,
}

const ALL: [Controller; 3] = [Controller::Cores, Controller::Memory, Controller::Devices];

/// The limits that the jobs of the owner and of guests should have.
#[derive(Clone, Copy, PartialEq)]
struct Wanted {
    owners: &'static [Controller],
    guests: &'static [Controller],
}

impl Wanted {
    fn read(config: &Config) -> Wanted {
        let owners: &[_] = match config.get("exec.cgroup.owner-jobs").and_then(|value| value.as_str()) {
            Some("all") => &ALL,
            Some("none") => &[],
            _ => &[Controller::Memory],
        };
        Wanted { owners, guests: if config.get("exec.imp").is_some() { &ALL } else { &[] } }
    }
}

impl Enforcement {
    pub fn new(setup: &Setup) -> Enforcement {
        Enforcement {
            rank: setup.rank,
            owner: setup.owner,
            wanted: Wanted::read(&setup.config),
            found: Unenforced::default(),
            round: None,
            is_outdated: false,
            outstanding: 0,
            waiting: Vec::new(),
        }
    }

    pub fn configure(&mut self, config: &Config) {
        let wanted = Wanted::read(config);
        self.is_outdated |= mem::replace(&mut self.wanted, wanted) != wanted;
    }

    pub fn ask(&mut self, caller: &Caller<UnenforcedGet>, children: Vec<Rank>, has_gpus: bool, cx: &mut Cx) {
        self.waiting.push(caller.clone());
        if mem::take(&mut self.is_outdated) || self.round.is_none_or(|began| cx.now().since(began) > FRESH) {
            let round = Some(cx.now());
            (self.round, self.found, self.outstanding) = (round, self.look(has_gpus), children.len());
            for child in children {
                cx.to(child).call(UnenforcedGet, move |service, part, cx| {
                    service.enforcement.collect(round, part.unwrap_or_default(), 1, cx);
                });
            }
            cx.after(PATIENCE, move |service, cx| {
                service.enforcement.collect(round, Unenforced::default(), usize::MAX, cx)
            });
        }
        self.collect(self.round, Unenforced::default(), 0, cx);
    }

    /// Takes what `children` more of the children have said.
    fn collect(&mut self, round: Option<Timestamp>, part: Unenforced, children: usize, cx: &mut Cx) {
        if round != self.round {
            return;
        }
        part.limits.into_iter().for_each(|(what, ranks)| self.found.limits.entry(what).or_default().insert_all(&ranks));
        self.outstanding = self.outstanding.saturating_sub(children);
        if self.outstanding == 0 {
            mem::take(&mut self.waiting).iter().for_each(|caller| cx.reply(caller, self.found.clone()));
        }
    }

    fn look(&self, has_gpus: bool) -> Unenforced {
        let Wanted { owners, guests } = self.wanted;
        let mut found = Unenforced::default();
        for (home, wanted, whose) in
            [(Home::find(self.owner), owners, "the owner's"), (Home::of_imp(self.owner), guests, "guests'")]
        {
            for &controller in
                wanted.iter().filter(|&&it| !home.enforces(it) && (has_gpus || it != Controller::Devices))
            {
                let what = format!("the {} of {whose} jobs", ["cores", "memory", "GPUs"][controller as usize]);
                found.limits.entry(what).or_default().insert(self.rank.0);
            }
        }
        found
    }
}
