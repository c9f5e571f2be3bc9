// SPDX-License-Identifier: MPL-2.0
//! What a guest's shell may say. Its user can make it say anything, so it is believed only about its own steps on this
//! node, only once about each phase, and only as fast as the store takes it. It has no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use ferroflux_format::{Idset, Rank};
use ferroflux_job::AttemptId;
use ferroflux_wire::proto::shell::{Action, Blame, News, Notice, Order, Phase, Sink, StepId, Tally};

use crate::failure::{Failure, FaultOf};

/// The most bytes of a step that may be on their way to the store, and of other news between two orders.
const WINDOW: usize = 64 << 20;
/// What a notice costs besides its bytes.
const OVERHEAD: usize = 256;

/// How much longer a shell is waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    Ample,
    /// It is told to go.
    Short,
    /// It is killed.
    None,
}

pub struct Vetting {
    attempt: AttemptId,
    rank: Rank,
    /// Those that have not finished, by number.
    steps: BTreeMap<u32, Account>,
    /// Those that have not been answered.
    queries: Vec<(StepId, u32)>,
    files: SharedFiles,
    terminations: BTreeMap<u32, u32>,
    chatter: usize,
}

/// The first of a job's nodes may write the output of all, and then stays after its own finish.
#[derive(Clone, Copy, PartialEq)]
enum SharedFiles {
    None,
    Possible,
    Open,
    /// Until this query is answered.
    Closing(u32),
}

#[derive(Default)]
struct Account {
    has_opened: bool,
    has_started: bool,
    is_spooling: bool,
    is_in_barrier: bool,
    /// What came before each request for credit that has not been granted, and what has come since.
    loans: VecDeque<usize>,
    unasked: usize,
    debt: usize,
}

impl Vetting {
    pub fn new(attempt: AttemptId, rank: Rank, leads_others: bool) -> Vetting {
        let files = if leads_others { SharedFiles::Possible } else { SharedFiles::None };
        Vetting {
            attempt,
            rank,
            steps: BTreeMap::new(),
            queries: Vec::new(),
            files,
            terminations: BTreeMap::new(),
            chatter: 0,
        }
    }

    /// Counts the orders to end a step. A shell that works has obeyed the second.
    pub fn patience_after(&mut self, order: &Order) -> Patience {
        match order.action {
            Action::Terminate(_) => {}
            // No more orders will come for the job.
            Action::Abandon if order.step.is_main() => return Patience::Short,
            _ => return Patience::Ample,
        }
        let count = self.terminations.entry(order.step.number).or_default();
        *count += 1;
        match count {
            ..=2 => Patience::Ample,
            3 => Patience::Short,
            _ => Patience::None,
        }
    }

    /// Notes an order that goes to the shell.
    pub fn note(&mut self, Order { step, query, action, .. }: &Order) {
        self.chatter = 0;
        self.queries.extend(query.map(|query| (*step, query)));
        match (action, self.steps.get_mut(&step.number)) {
            (Action::Launch(_), None) => drop(self.steps.insert(step.number, Account::default())),
            (Action::Credit, Some(account)) => account.debt -= account.loans.pop_front().unwrap_or(0),
            (Action::LeaveBarrier(_), Some(account)) => account.is_in_barrier = false,
            (Action::Close, _) if step.is_main() => self.files = query.map_or(SharedFiles::None, SharedFiles::Closing),
            _ => {}
        }
    }

    /// Whether the shell has nothing more to do.
    pub fn is_through(&self) -> bool {
        self.steps.is_empty() && matches!(self.files, SharedFiles::None | SharedFiles::Possible)
    }

    /// Gives what is to be passed on of a notice of `size` bytes, or else the shell's offence.
    pub fn vet(&mut self, Notice { step, mut news }: Notice, size: usize) -> Result<Option<Notice>, &'static str> {
        if step.attempt != self.attempt {
            return Err("spoke of another job");
        }
        let (rank, cost) = (self.rank, size + OVERHEAD);
        let is_stored = matches!(news, News::Output(_) | News::Log { .. } | News::Redirect { .. });
        self.chatter += if is_stored { 0 } else { cost };
        if self.chatter > WINDOW {
            return Err("sent too many notices");
        }
        let is_ours = |tally: &Tally| {
            let own = Idset::single(rank.0);
            tally.ranks == own
                && tally.barrier == 0
                && tally.idle.is_subset(&own)
                && tally.tasks.iter().all(|task| task.broker == rank)
        };
        let is_allowed = match (&mut news, self.steps.get_mut(&step.number)) {
            (News::Reached(_, tally), _) if !is_ours(tally) => false,
            (News::Reached(Phase::Answer(query), _), _) => {
                if step.is_main() && self.files == SharedFiles::Closing(*query) {
                    self.files = SharedFiles::None;
                }
                self.queries.extract_if(.., |asked| *asked == (step, *query)).count() > 0
            }
            (News::Failed { blame, .. }, _) => {
                // A guest's word alone must not drain a node. The next job will show the IMP a real fault.
                if *blame != Blame::Job {
                    *blame = Blame::MaybeNode(rank);
                }
                true
            }
            (News::Unknown, _) => return Ok(None),
            (_, None) => false,
            (News::Reached(Phase::Started, _), Some(account)) => !mem::replace(&mut account.has_started, true),
            (News::Reached(Phase::Barrier, _), Some(account)) => {
                account.has_started && !mem::replace(&mut account.is_in_barrier, true)
            }
            (News::Reached(Phase::Finished, _), Some(account)) => {
                account.has_started && self.steps.remove(&step.number).is_some()
            }
            (News::Opened(outline), Some(account)) => {
                if step.is_main() && self.files == SharedFiles::Possible && outline.sinks.contains(&Sink::SharedFile) {
                    self.files = SharedFiles::Open;
                }
                !mem::replace(&mut account.has_opened, true)
            }
            (News::WantCredit(asker), Some(account)) => {
                account.loans.push_back(mem::take(&mut account.unasked));
                *asker == rank
            }
            (News::Log { rank: claimed, .. } | News::Name { rank: claimed, .. }, _) if *claimed != rank => false,
            (News::Name { .. }, _) => true,
            (News::Spooling(claimed), Some(account)) => {
                *claimed == rank && !mem::replace(&mut account.is_spooling, true)
            }
            (News::Exited { task, .. } | News::Unfinalized(task), _) => task.broker == rank,
            (_, Some(account)) if is_stored && account.debt + cost <= WINDOW => {
                (account.debt, account.unasked) = (account.debt + cost, account.unasked + cost);
                true
            }
            // Tasks that are killed have their pipes emptied without credit.
            _ if is_stored && self.terminations.contains_key(&step.number) => {
                self.chatter += OVERHEAD;
                return Ok(None);
            }
            _ if is_stored => return Err("sent more output than it had credit for"),
            _ => false,
        };
        if is_allowed { Ok(Some(Notice { step, news })) } else { Err("sent a notice that was not its to send") }
    }

    /// All that a shell which has gone left unsaid.
    pub fn write_off(&mut self, failure: &Failure) -> Vec<Notice> {
        let mut notices = Vec::new();
        // The IMP blames the node only before a task can have started. After any other end, some may have.
        let is_idle = failure.fault != FaultOf::Job;
        let rank = self.rank;
        let failure = || failure.clone().into_news(rank);
        if matches!(self.files, SharedFiles::Open | SharedFiles::Closing(_)) && !self.steps.contains_key(&0) {
            notices.push(Notice { step: StepId::main(self.attempt), news: failure() });
        }
        for (number, account) in mem::take(&mut self.steps) {
            let started = if is_idle { super::idle(rank) } else { News::Reached(Phase::Started, Tally::of(rank)) };
            let start = (!account.has_started).then_some(started);
            let news = [failure()].into_iter().chain(start).chain([super::finished(self.rank)]);
            notices.extend(news.map(|news| Notice { step: StepId { attempt: self.attempt, number }, news }));
        }
        let answer = |(step, query)| Notice { step, news: News::Reached(Phase::Answer(query), Tally::of(self.rank)) };
        notices.extend(mem::take(&mut self.queries).into_iter().map(answer));
        notices
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ferroflux_format::JobId;
    use ferroflux_wire::proto::shell::{Launch, Loss, Outline, Output, Stream};

    use super::super::{finished, idle};
    use super::*;

    const STEP: StepId = StepId::main(AttemptId::first(JobId(7)));
    const HERE: Rank = Rank(3);

    fn order(vetting: &mut Vetting, query: Option<u32>, action: Action) {
        vetting.note(&Order { step: STEP, ranks: Idset::new(), query, action });
    }

    fn say(vetting: &mut Vetting, news: News) -> Result<bool, &'static str> {
        vetting.vet(Notice { step: STEP, news }, 1 << 20).map(|notice| notice.is_some())
    }

    fn running(leads_others: bool) -> Vetting {
        let mut vetting = Vetting::new(STEP.attempt, HERE, leads_others);
        order(&mut vetting, None, Action::Launch(Arc::new(Launch::default())));
        let outline = Outline { sinks: [Sink::SharedFile; 2], ..Outline::default() };
        assert_eq!([News::Opened(outline.into()), idle(HERE)].map(|news| say(&mut vetting, news)), [Ok(true); 2]);
        vetting
    }

    #[test]
    fn a_shell_speaks_only_of_its_own_step_and_node() {
        for news in [
            finished(Rank(4)),
            idle(HERE),
            News::Reached(Phase::Answer(1), Tally::of(HERE)),
            News::Lost { ranks: Idset::single(HERE.0), cause: Loss::Node },
            News::WantCredit(Rank(0)),
            News::Log { rank: Rank(0), level: 3, message: String::new() },
        ] {
            assert!(say(&mut running(false), news.clone()).is_err(), "{news:?}");
        }
        for step in [StepId::main(AttemptId::first(JobId(8))), StepId { number: 1, ..STEP }] {
            assert!(running(false).vet(Notice { step, news: finished(HERE) }, 0).is_err());
        }
    }

    /// The brokers keep what is brought to a barrier until it ends.
    #[test]
    fn a_shell_is_in_one_barrier_at_a_time() {
        let enter = |barrier| News::Reached(Phase::Barrier, Tally { barrier, ..Tally::of(HERE) });
        let mut vetting = running(false);
        assert_eq!(say(&mut vetting, enter(0)), Ok(true));
        order(&mut vetting, None, Action::LeaveBarrier("".into()));
        assert_eq!(say(&mut vetting, enter(0)), Ok(true));
        order(&mut vetting, None, Action::Signal(0));
        assert!(say(&mut vetting, enter(0)).is_err() && say(&mut running(false), enter(9)).is_err());
    }

    #[test]
    fn output_needs_credit_that_was_asked_for_after_it() {
        let output = || News::Output(Output { stream: Stream::Stdout, task: 0, data: "".into() });
        let mut honest = running(false);
        for _ in 0..200 {
            assert_eq!([output(), News::WantCredit(HERE)].map(|news| say(&mut honest, news)), [Ok(true); 2]);
            order(&mut honest, None, Action::Credit);
        }
        let mut greedy = running(false);
        (0..50).for_each(|_| assert_eq!(say(&mut greedy, News::WantCredit(HERE)), Ok(true)));
        let passes = |round: &u32| {
            (*round < 50).then(|| order(&mut greedy, None, Action::Credit));
            say(&mut greedy, output()).is_ok()
        };
        assert_eq!((0..200).take_while(passes).count(), 63);
    }

    #[test]
    fn only_the_writer_of_shared_files_stays_after_its_finish() {
        let (mut alone, mut leader) = (running(false), running(true));
        [&mut alone, &mut leader].into_iter().for_each(|vetting| assert_eq!(say(vetting, finished(HERE)), Ok(true)));
        assert!(alone.is_through() && !leader.is_through());
        order(&mut leader, Some(5), Action::Close);
        assert!(!leader.is_through());
        assert_eq!(say(&mut leader, News::Reached(Phase::Answer(5), Tally::of(HERE))), Ok(true));
        assert!(leader.is_through() && leader.write_off(&Failure::new("gone")).is_empty());
    }

    #[test]
    fn a_guest_can_only_cast_doubt_on_its_own_node() {
        let news = News::Failed { note: String::new(), exit_code: 1, blame: Blame::Node(Rank(0)) };
        let passed = running(false).vet(Notice { step: STEP, news }, 0).unwrap().unwrap();
        assert!(matches!(passed.news, News::Failed { blame: Blame::MaybeNode(HERE), .. }));
    }

    #[test]
    fn a_shell_that_died_unheard_may_have_started_tasks() {
        for (fault, is_idle) in [(FaultOf::Job, false), (FaultOf::Node, true)] {
            let mut vetting = Vetting::new(STEP.attempt, HERE, false);
            order(&mut vetting, None, Action::Launch(Arc::new(Launch::default())));
            let notices = vetting.write_off(&Failure { fault, ..Failure::new("gone") });
            let News::Reached(Phase::Started, tally) = &notices[1].news else { panic!("{notices:?}") };
            assert_eq!(tally.idle.contains(HERE.0), is_idle);
        }
    }

    #[test]
    fn a_shell_that_has_gone_leaves_nothing_awaited() {
        let mut vetting = running(false);
        order(&mut vetting, Some(2), Action::ListTasks);
        let news: Vec<News> = vetting.write_off(&Failure::new("gone")).into_iter().map(|notice| notice.news).collect();
        use {News::*, Phase::*};
        assert!(matches!(news[..], [Failed { .. }, Reached(Finished, _), Reached(Answer(2), _)]), "{news:?}");
    }
}
