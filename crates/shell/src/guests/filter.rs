// SPDX-License-Identifier: MPL-2.0
//! Checks the notices of a guest's shell. It has no I/O.
//!
//! The guest controls that process and can make it send anything. So a notice is accepted only if it is about the
//! shell's own steps on this node, reports each phase only once, and keeps within the credit for output.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use ferroflux_format::{Idset, Rank};
use ferroflux_job::AttemptId;
use ferroflux_wire::proto::shell::{Action, Blame, Contribution, Notice, Order, Sink, StepEvent, StepId, StepPhase};

use crate::failure::{FaultOf, StepFailure};

/// The most bytes of a step that may be on their way to the store, and of other notices between two orders.
const WINDOW: usize = 64 << 20;
/// The cost of a notice besides its bytes.
const OVERHEAD: usize = 256;

/// How hard the host tries to end a shell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Escalation {
    Wait,
    /// Close its socket, which tells it to exit.
    Dismiss,
    Kill,
}

pub struct NoticeFilter {
    attempt: AttemptId,
    rank: Rank,
    /// The steps that have not finished, by number.
    steps: BTreeMap<u32, StepProgress>,
    /// The queries that have not been answered.
    queries: Vec<(StepId, u32)>,
    files: SharedFileGuard,
    /// How many orders to end each step have been sent.
    terminations: BTreeMap<u32, u32>,
    /// The size of the notices without output since the last order.
    other_bytes: usize,
}

/// The first of a job's nodes may write the output of all, and then stays after its own finish.
#[derive(Clone, Copy, PartialEq)]
enum SharedFileGuard {
    None,
    Possible,
    Open,
    /// Until this query is answered.
    Closing(u32),
}

#[derive(Default)]
struct StepProgress {
    has_port: bool,
    has_opened: bool,
    has_started: bool,
    is_spooling: bool,
    is_in_barrier: bool,
    /// For each request for credit that has not been granted, the size of the output that it covers.
    credit_requests: VecDeque<usize>,
    /// The size of the output since the last request.
    unrequested_bytes: usize,
    /// The sum of both.
    unstored_bytes: usize,
}

impl NoticeFilter {
    pub fn new(attempt: AttemptId, rank: Rank, leads_others: bool) -> NoticeFilter {
        let files = if leads_others {
            SharedFileGuard::Possible
        } else {
            SharedFileGuard::None
        };
        NoticeFilter {
            attempt,
            rank,
            steps: BTreeMap::new(),
            queries: Vec::new(),
            files,
            terminations: BTreeMap::new(),
            other_bytes: 0,
        }
    }

    /// Counts the orders to end a step. A shell that works has obeyed the second.
    pub fn escalation_for(&mut self, order: &Order) -> Escalation {
        match order.action {
            Action::Terminate(_) => {}
            // No more orders will come for the job.
            Action::Abandon if order.step.is_main() => return Escalation::Dismiss,
            _ => return Escalation::Wait,
        }
        let count = self.terminations.entry(order.step.number).or_default();
        *count += 1;
        match count {
            ..=2 => Escalation::Wait,
            3 => Escalation::Dismiss,
            _ => Escalation::Kill,
        }
    }

    /// Notes an order that goes to the shell.
    pub fn note(
        &mut self,
        Order {
            step, query, action, ..
        }: &Order,
    ) {
        self.other_bytes = 0;
        self.queries.extend(query.map(|query| (*step, query)));
        match (action, self.steps.get_mut(&step.number)) {
            (Action::Launch(_), None) => {
                self.steps.insert(step.number, StepProgress::default());
            }
            (Action::Credit, Some(progress)) => {
                progress.unstored_bytes -= progress.credit_requests.pop_front().unwrap_or(0)
            }
            (Action::LeaveBarrier(_), Some(progress)) => progress.is_in_barrier = false,
            (Action::Close, _) if step.is_main() => {
                self.files = query.map_or(SharedFileGuard::None, SharedFileGuard::Closing)
            }
            _ => {}
        }
    }

    /// Whether the shell has nothing more to do.
    pub fn is_done(&self) -> bool {
        self.steps.is_empty() && matches!(self.files, SharedFileGuard::None | SharedFileGuard::Possible)
    }

    /// Returns the notice of `size` bytes if it is to be passed on. An error says how the shell broke the protocol.
    pub fn check(&mut self, Notice { step, mut news }: Notice, size: usize) -> Result<Option<Notice>, &'static str> {
        if step.attempt != self.attempt {
            return Err("spoke of another job");
        }
        let (rank, cost) = (self.rank, size + OVERHEAD);
        let is_stored = matches!(
            news,
            StepEvent::Output(_) | StepEvent::Log { .. } | StepEvent::Redirect { .. }
        );
        self.other_bytes += if is_stored { 0 } else { cost };
        if self.other_bytes > WINDOW {
            return Err("sent too many notices");
        }
        let is_ours = |contribution: &Contribution| {
            let own = Idset::single(rank.0);
            contribution.ranks == own
                && contribution.barrier == 0
                && contribution.idle.is_subset(&own)
                && contribution.tasks.iter().all(|task| task.broker == rank)
        };
        let is_allowed = match (&mut news, self.steps.get_mut(&step.number)) {
            (StepEvent::Reached(_, contribution), _) if !is_ours(contribution) => false,
            (StepEvent::Reached(StepPhase::Answer(query), _), _) => {
                if step.is_main() && self.files == SharedFileGuard::Closing(*query) {
                    self.files = SharedFileGuard::None;
                }
                self.queries.extract_if(.., |asked| *asked == (step, *query)).count() > 0
            }
            (StepEvent::Failed { blame, .. }, _) => {
                // A guest's word alone must not drain a node. The next job will show the IMP a real fault.
                if *blame != Blame::Job {
                    *blame = Blame::MaybeNode(rank);
                }
                true
            }
            (StepEvent::Unknown, _) => return Ok(None),
            (_, None) => false,
            (StepEvent::Reached(StepPhase::Started, _), Some(progress)) => {
                !mem::replace(&mut progress.has_started, true)
            }
            (StepEvent::Reached(StepPhase::Barrier, _), Some(progress)) => {
                progress.has_started && !mem::replace(&mut progress.is_in_barrier, true)
            }
            (StepEvent::Reached(StepPhase::Finished, _), Some(progress)) => {
                progress.has_started && self.steps.remove(&step.number).is_some()
            }
            (StepEvent::Opened(outline), Some(progress)) => {
                if step.is_main()
                    && self.files == SharedFileGuard::Possible
                    && outline.sinks.contains(&Sink::SharedFile)
                {
                    self.files = SharedFileGuard::Open;
                }
                !mem::replace(&mut progress.has_opened, true)
            }
            (StepEvent::WantCredit(asker), Some(progress)) => {
                progress
                    .credit_requests
                    .push_back(mem::take(&mut progress.unrequested_bytes));
                *asker == rank
            }
            (StepEvent::Log { rank: claimed, .. } | StepEvent::Name { rank: claimed, .. }, _) if *claimed != rank => {
                false
            }
            (StepEvent::Name { .. }, _) => true,
            (StepEvent::Port(_), Some(progress)) => step.is_main() && !mem::replace(&mut progress.has_port, true),
            (StepEvent::Spooling(claimed), Some(progress)) => {
                *claimed == rank && !mem::replace(&mut progress.is_spooling, true)
            }
            (StepEvent::Exited { task, .. } | StepEvent::Unfinalized(task), _) => task.broker == rank,
            (_, Some(progress)) if is_stored && progress.unstored_bytes + cost <= WINDOW => {
                progress.unstored_bytes += cost;
                progress.unrequested_bytes += cost;
                true
            }
            // Tasks that are killed have their pipes emptied without credit.
            _ if is_stored && self.terminations.contains_key(&step.number) => {
                self.other_bytes += OVERHEAD;
                return Ok(None);
            }
            _ if is_stored => return Err("sent more output than it had credit for"),
            _ => false,
        };
        if is_allowed {
            Ok(Some(Notice { step, news }))
        } else {
            Err("sent a notice that was not its to send")
        }
    }

    /// The notices that rank 0 still waits for from a shell that has exited.
    pub fn missing_notices(&mut self, failure: &StepFailure) -> Vec<Notice> {
        let mut notices = Vec::new();
        // The IMP blames the node only before a task can have started. After any other end, some may have.
        let is_idle = failure.fault != FaultOf::Job;
        let rank = self.rank;
        let failure = || failure.clone().into_news(rank);
        if matches!(self.files, SharedFileGuard::Open | SharedFileGuard::Closing(_)) && !self.steps.contains_key(&0) {
            notices.push(Notice {
                step: StepId::main(self.attempt),
                news: failure(),
            });
        }
        for (number, progress) in mem::take(&mut self.steps) {
            let started = if is_idle {
                super::idle(rank)
            } else {
                StepEvent::Reached(StepPhase::Started, Contribution::of(rank))
            };
            let start = (!progress.has_started).then_some(started);
            let news = [failure()].into_iter().chain(start).chain([super::finished(self.rank)]);
            notices.extend(news.map(|news| Notice {
                step: StepId {
                    attempt: self.attempt,
                    number,
                },
                news,
            }));
        }
        let answer = |(step, query)| Notice {
            step,
            news: StepEvent::Reached(StepPhase::Answer(query), Contribution::of(self.rank)),
        };
        notices.extend(mem::take(&mut self.queries).into_iter().map(answer));
        notices
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ferroflux_format::JobId;
    use ferroflux_wire::proto::shell::{Launch, Loss, Output, StepInfo, Stream};

    use super::super::{finished, idle};
    use super::*;

    const STEP: StepId = StepId::main(AttemptId::first(JobId(7)));
    const HERE: Rank = Rank(3);

    fn order(filter: &mut NoticeFilter, query: Option<u32>, action: Action) {
        filter.note(&Order {
            step: STEP,
            ranks: Idset::new(),
            query,
            action,
        });
    }

    fn say(filter: &mut NoticeFilter, news: StepEvent) -> Result<bool, &'static str> {
        filter
            .check(Notice { step: STEP, news }, 1 << 20)
            .map(|notice| notice.is_some())
    }

    fn running(leads_others: bool) -> NoticeFilter {
        let mut filter = NoticeFilter::new(STEP.attempt, HERE, leads_others);
        order(&mut filter, None, Action::Launch(Arc::new(Launch::default())));
        let outline = StepInfo {
            sinks: [Sink::SharedFile; 2],
            ..StepInfo::default()
        };
        assert_eq!(
            [StepEvent::Opened(outline.into()), idle(HERE)].map(|news| say(&mut filter, news)),
            [Ok(true); 2]
        );
        filter
    }

    #[test]
    fn a_shell_speaks_only_of_its_own_step_and_node() {
        for news in [
            finished(Rank(4)),
            idle(HERE),
            StepEvent::Reached(StepPhase::Answer(1), Contribution::of(HERE)),
            StepEvent::Lost {
                ranks: Idset::single(HERE.0),
                cause: Loss::Node,
            },
            StepEvent::WantCredit(Rank(0)),
            StepEvent::Log {
                rank: Rank(0),
                level: 3,
                message: String::new(),
            },
        ] {
            assert!(say(&mut running(false), news.clone()).is_err(), "{news:?}");
        }
        for step in [StepId::main(AttemptId::first(JobId(8))), StepId { number: 1, ..STEP }] {
            assert!(
                running(false)
                    .check(
                        Notice {
                            step,
                            news: finished(HERE)
                        },
                        0
                    )
                    .is_err()
            );
        }
    }

    /// The brokers keep the data of a barrier until it ends.
    #[test]
    fn a_shell_is_in_one_barrier_at_a_time() {
        let enter = |barrier| {
            let contribution = Contribution {
                barrier,
                ..Contribution::of(HERE)
            };
            StepEvent::Reached(StepPhase::Barrier, contribution)
        };
        let mut filter = running(false);
        assert_eq!(say(&mut filter, enter(0)), Ok(true));
        order(&mut filter, None, Action::LeaveBarrier("".into()));
        assert_eq!(say(&mut filter, enter(0)), Ok(true));
        order(&mut filter, None, Action::Signal(0));
        assert!(say(&mut filter, enter(0)).is_err() && say(&mut running(false), enter(9)).is_err());
    }

    #[test]
    fn output_needs_credit_that_was_asked_for_after_it() {
        let output = || {
            StepEvent::Output(Output {
                stream: Stream::Stdout,
                task: 0,
                data: "".into(),
            })
        };
        let mut honest = running(false);
        for _ in 0..200 {
            assert_eq!(
                [output(), StepEvent::WantCredit(HERE)].map(|news| say(&mut honest, news)),
                [Ok(true); 2]
            );
            order(&mut honest, None, Action::Credit);
        }
        let mut greedy = running(false);
        for _ in 0..50 {
            assert_eq!(say(&mut greedy, StepEvent::WantCredit(HERE)), Ok(true));
        }
        let passes = |round: &u32| {
            if *round < 50 {
                order(&mut greedy, None, Action::Credit);
            }
            say(&mut greedy, output()).is_ok()
        };
        assert_eq!((0..200).take_while(passes).count(), 63);
    }

    #[test]
    fn only_the_writer_of_shared_files_stays_after_its_finish() {
        let (mut alone, mut leader) = (running(false), running(true));
        for filter in [&mut alone, &mut leader] {
            assert_eq!(say(filter, finished(HERE)), Ok(true));
        }
        assert!(alone.is_done() && !leader.is_done());
        order(&mut leader, Some(5), Action::Close);
        assert!(!leader.is_done());
        assert_eq!(
            say(
                &mut leader,
                StepEvent::Reached(StepPhase::Answer(5), Contribution::of(HERE))
            ),
            Ok(true)
        );
        assert!(leader.is_done() && leader.missing_notices(&StepFailure::new("gone")).is_empty());
    }

    #[test]
    fn a_guest_can_only_cast_doubt_on_its_own_node() {
        let news = StepEvent::Failed {
            note: String::new(),
            exit_code: 1,
            blame: Blame::Node(Rank(0)),
        };
        let passed = running(false).check(Notice { step: STEP, news }, 0).unwrap().unwrap();
        assert!(matches!(
            passed.news,
            StepEvent::Failed {
                blame: Blame::MaybeNode(HERE),
                ..
            }
        ));
    }

    #[test]
    fn a_shell_that_died_unheard_may_have_started_tasks() {
        for (fault, is_idle) in [(FaultOf::Job, false), (FaultOf::Node, true)] {
            let mut filter = NoticeFilter::new(STEP.attempt, HERE, false);
            order(&mut filter, None, Action::Launch(Arc::new(Launch::default())));
            let notices = filter.missing_notices(&StepFailure {
                fault,
                ..StepFailure::new("gone")
            });
            let StepEvent::Reached(StepPhase::Started, contribution) = &notices[1].news else {
                panic!("{notices:?}")
            };
            assert_eq!(contribution.idle.contains(HERE.0), is_idle);
        }
    }

    #[test]
    fn a_shell_that_has_gone_leaves_nothing_awaited() {
        let mut filter = running(false);
        order(&mut filter, Some(2), Action::ListTasks);
        let news: Vec<StepEvent> = filter
            .missing_notices(&StepFailure::new("gone"))
            .into_iter()
            .map(|notice| notice.news)
            .collect();
        use {StepEvent::*, StepPhase::*};
        assert!(
            matches!(news[..], [Failed { .. }, Reached(Finished, _), Reached(Answer(2), _)]),
            "{news:?}"
        );
    }
}
