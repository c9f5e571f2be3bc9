// SPDX-License-Identifier: MPL-2.0
//! A job whose nodes go and come back, or which an earlier execution service has launched (RFC 32).
//!
//! Whatever was on its way to or from a node that went may be lost. When the node is back its host is resumed: it says
//! again all that is not known to be stored, and is given again the orders that still matter. The launch is among those
//! only if the host has the memory that the job's record names, so that it would know if it had launched the job.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{Idset, Rank, Timestamp};
use ferroflux_wire::proto::shell::{Action, Incarnation, Launch, Loss, News, Resume, Series, Sink, TimeLimit};
use serde::{Deserialize, Serialize};

use super::job::{Job, Stage, Turn};

/// How many signals wait for nodes that are away.
const MOST_MISSED_SIGNALS: usize = 64;
/// A timer that is later than this has not merely waited for its turn.
const STALL: Duration = Duration::from_millis(500);

/// What is known of a job's hosts in a resumable instance.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tether {
    /// The host of each rank when the job was launched. Empty if the instance is not resumable.
    pub hosts: BTreeMap<Rank, Incarnation>,
    /// Kept until every rank has started.
    pub launch: Option<Arc<Launch>>,
    /// The number of the last news that was taken from each rank.
    pub heard: BTreeMap<Rank, u64>,
    /// The ranks that are not resumed, since they were given up.
    pub abandoned: Idset,
    /// The ranks whose tasks have exited, but whose output is still to come.
    pub spooling: Idset,
    absences: Vec<Absence>,
    replays: BTreeMap<Rank, Replay>,
    last_round: u32,
    /// The limit that the hosts know of.
    told_expiration: Option<Timestamp>,
    missed_signals: Vec<(Idset, i32)>,
}

/// Ranks that went together, and that the job waits for.
#[derive(Serialize, Deserialize)]
struct Absence {
    ranks: Idset,
    since: Timestamp,
    is_starting: bool,
}

/// The answer to a [`Resume`], until it is complete.
#[derive(Serialize, Deserialize)]
struct Replay {
    round: u32,
    has_begun: bool,
}

impl Tether {
    pub fn away(&self) -> Idset {
        self.absences.iter().fold(Idset::new(), |ranks, absence| ranks.union(&absence.ranks))
    }

    fn replaying(&self) -> Idset {
        self.replays.keys().copied().collect()
    }

    /// Whether all that the hosts have said has arrived.
    pub fn is_whole(&self) -> bool {
        self.absences.is_empty() && self.replays.is_empty()
    }

    /// Whether the tasks on `active` may have ended without rank 0 having heard of it.
    pub fn doubts(&self, active: &Idset) -> bool {
        !(self.is_whole() && self.spooling.is_disjoint(active))
            && active.is_subset(&self.away().union(&self.replaying()).union(&self.spooling))
    }

    /// Whether what a rank says now will be said again. It may have a gap, if the writer of the shared files was away.
    pub fn will_repeat(&self, rank: Rank) -> bool {
        self.replays.get(&rank).is_some_and(|replay| !replay.has_begun)
    }

    pub fn begin_replay(&mut self, rank: Rank, round: u32) {
        self.replays.entry(rank).and_modify(|replay| replay.has_begun |= replay.round == round);
    }

    pub fn end_replay(&mut self, rank: Rank, round: u32) {
        if self.replays.get(&rank).is_some_and(|replay| replay.round == round) {
            self.replays.remove(&rank);
        }
    }

    /// Keeps a signal for the ranks that are away.
    pub fn hold_signal(&mut self, signum: i32) {
        if !self.absences.is_empty() {
            self.missed_signals.drain(..self.missed_signals.len().saturating_sub(MOST_MISSED_SIGNALS));
            self.missed_signals.push((self.away(), signum));
        }
    }

    fn wait_for(&mut self, ranks: Idset, since: Timestamp, is_starting: bool) {
        let ranks = ranks.difference(&self.away());
        if !ranks.is_empty() {
            self.replays.retain(|rank, _| !ranks.contains(rank.0));
            self.absences.push(Absence { ranks, since, is_starting });
        }
    }

    fn stop_waiting(&mut self, ranks: &Idset) {
        self.absences.iter_mut().for_each(|absence| absence.ranks.remove_all(ranks));
        self.absences.retain(|absence| !absence.ranks.is_empty());
        self.replays.retain(|rank, _| !ranks.contains(rank.0));
    }
}

impl Job {
    pub(super) fn has_been_on(&self, ranks: &Idset) -> bool {
        !(self.resources.ranks().is_disjoint(ranks) && self.run.ranks.is_disjoint(ranks))
    }

    /// Whether the launch has to wait for some nodes, whose hosts the record must name.
    pub(super) fn awaits_nodes(&mut self, turn: &mut Turn) -> bool {
        let absent = turn.nodes.absent(self.resources.ranks());
        self.run.tether.wait_for(absent, turn.now(), true);
        !self.run.tether.is_whole() && self.ended_by.is_none()
    }

    /// Notes the hosts that the job is about to be launched on.
    pub(super) fn tie(&mut self, launch: &Arc<Launch>, turn: &Turn) {
        if turn.nodes.is_resumable {
            let hosts = self.resources.ranks().ranks().filter_map(|rank| Some((rank, turn.nodes.host(rank)?)));
            self.run.tether = Tether { hosts: hosts.collect(), launch: Some(launch.clone()), ..Tether::default() };
            self.save_hosts();
        }
    }

    /// Takes the news that some ranks can't be reached.
    pub(super) fn miss(&mut self, ranks: &Idset, is_starting: bool, turn: &mut Turn) {
        let needed = match self.stage {
            Stage::Opening(_) => self.resources.ranks().clone(),
            Stage::Running => {
                self.write_off_added(ranks, turn);
                self.run.active.union(&self.run.grown).union(&self.run.tether.replaying()).union(&self.file_writer())
            }
            _ => return,
        };
        let missed = needed.intersection(ranks).difference(&self.run.tether.abandoned);
        self.run.tether.wait_for(missed, turn.now(), is_starting);
    }

    /// Takes the news that some ranks can be reached, and have dropped the orders so far.
    pub(super) fn welcome(&mut self, ranks: &Idset, turn: &mut Turn) {
        let awaited = self.run.tether.away().union(&self.run.tether.replaying());
        self.run.tether.stop_waiting(ranks);
        if !matches!(self.stage, Stage::Running) {
            return;
        }
        self.write_off_added(ranks, turn);
        turn.order(self.step(), self.run.tether.abandoned.intersection(ranks), Action::Abandon);
        if self.file_writer().is_disjoint(ranks) {
            self.resume(&self.run.active.union(&awaited).intersection(ranks), turn);
        } else {
            // What the others have sent for the shared files may not have reached them.
            self.reopen_shared_files();
            self.resume(&self.run.ranks.clone(), turn);
        }
    }

    /// Resumes the hosts of some ranks, now or when they come.
    pub(super) fn resume(&mut self, ranks: &Idset, turn: &mut Turn) {
        let (step, tether) = (self.step(), &mut self.run.tether);
        let ranks = ranks.intersection(&self.run.ranks).difference(&tether.abandoned);
        tether.wait_for(ranks.difference(turn.nodes.present()), turn.now(), true);
        let ranks = ranks.intersection(turn.nodes.present());
        tether.last_round = tether.last_round.wrapping_add(1);
        let round = tether.last_round;
        tether.replays.extend(ranks.ranks().map(|rank| (rank, Replay { round, has_begun: false })));
        let remembers = |rank: &Rank| tether.hosts.get(rank).copied() == turn.nodes.host(*rank);
        let trusted: Idset = ranks.ranks().filter(remembers).collect();
        let launch = tether.launch.clone().filter(|_| self.ended_by.is_none());
        turn.order(step, ranks.difference(&trusted), Action::Resume(Resume { round, launch: None }));
        turn.order(step, trusted, Action::Resume(Resume { round, launch }));
        turn.order(step, ranks.clone(), self.limit_order(turn));
        for (missed, signum) in &mut self.run.tether.missed_signals {
            turn.order(step, missed.intersection(&ranks), Action::Signal(*signum));
            missed.remove_all(&ranks);
        }
        self.run.tether.missed_signals.retain(|(missed, _)| !missed.is_empty());
        self.repeat_termination(&ranks, turn);
        self.repeat_queries(&ranks, turn);
    }

    fn limit_order(&self, turn: &Turn) -> Action {
        let kill_timeout = turn.settings.kill_timeout.0;
        Action::Limit(self.expiration.map(|expiration| TimeLimit { expiration, kill_timeout }))
    }

    /// Takes news that may have been taken before.
    pub(super) fn hear_numbered(&mut self, rank: Rank, number: u64, news: News, turn: &mut Turn) {
        if self.run.tether.will_repeat(rank) {
            return;
        }
        let heard = self.run.tether.heard.entry(rank).or_default();
        let is_new = mem::replace(heard, number.max(*heard)) < number;
        match news {
            News::Output(output) if self.sinks()[output.stream as usize] == Sink::SharedFile => {
                let write = Action::Once(Series::Output(rank), number, Box::new(Action::Write(output)));
                return turn.order(self.step(), self.leader(), write);
            }
            News::Name { local_id, request, .. } => {
                let result = self.serve_name(&request, is_new);
                let answer = Action::Once(Series::Name(local_id), number, Box::new(Action::Named { local_id, result }));
                turn.order(self.step(), Idset::single(rank.0), answer);
            }
            news if is_new => self.hear(news, turn),
            _ => {}
        }
        if is_new {
            self.unsaved.note_heard(rank);
        }
    }

    /// Waits no more for some ranks. If they come back, what they still run of the job is killed.
    pub(super) fn abandon(&mut self, ranks: &Idset, turn: &mut Turn) {
        self.run.tether.stop_waiting(ranks);
        let news = ranks.intersection(&self.run.ranks).difference(&self.run.tether.abandoned);
        if turn.nodes.is_resumable && !news.is_empty() {
            self.run.tether.abandoned.insert_all(&news);
            turn.order(self.step(), news, Action::Abandon);
            self.unsaved.note();
        }
    }

    /// When the next node that is away is given up.
    pub(super) fn absence_deadline(&self, turn: &Turn) -> Option<Timestamp> {
        self.run.tether.absences.iter().filter_map(|absence| absence.deadline(turn)).min()
    }

    /// Gives up the nodes that have been away for too long, and tells the hosts of a new time limit.
    pub(super) fn settle_tether(&mut self, turn: &mut Turn) {
        for absence in self.run.tether.absences.iter_mut().filter(|absence| absence.is_starting) {
            // This broker has been stalled, and could not have heard of a host.
            if absence.deadline(turn).is_some_and(|time| turn.now().since(time) > STALL) {
                absence.since = turn.now();
            }
        }
        let is_overdue = |absence: &&Absence| absence.deadline(turn).is_some_and(|time| time <= turn.now());
        let overdue = self.run.tether.absences.iter().filter(is_overdue);
        let overdue = overdue.fold(Idset::new(), |ranks, absence| ranks.union(&absence.ranks));
        if !overdue.is_empty() {
            self.lose(&overdue, &Loss::Node, turn);
        }
        if matches!(self.stage, Stage::Running)
            && mem::replace(&mut self.run.tether.told_expiration, self.expiration) != self.expiration
        {
            turn.order(self.step(), self.run.active.clone(), self.limit_order(turn));
        }
    }
}

impl Absence {
    fn deadline(&self, turn: &Turn) -> Option<Timestamp> {
        turn.nodes.deadline(self.since, self.is_starting, turn.settings)
    }
}
