// SPDX-License-Identifier: MPL-2.0
//! A ledger between made-up orders and made-up steps.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::JobId;
use ferroflux_job::AttemptNumber;
use ferroflux_wire::proto::shell::{Contribution, Launch, Output, Series, Stream, TimeLimit};

use super::*;

const STEP: StepId = StepId::main(AttemptId::first(JobId(1)));

fn launch() -> Arc<Launch> {
    Arc::new(Launch::default())
}

fn resume(launch: Option<Arc<Launch>>) -> Action {
    Action::Resume(Resume { round: 1, launch })
}

fn first_word(value: impl std::fmt::Debug) -> String {
    format!("{value:?}")
        .chars()
        .take_while(char::is_ascii_alphabetic)
        .collect()
}

fn names(orders: Vec<Order>) -> Vec<String> {
    orders.into_iter().map(|order| first_word(order.action)).collect()
}

impl Ledger {
    fn running() -> Ledger {
        let mut ledger = Ledger::new(Rank(0), Some(Incarnation(1)));
        assert_eq!(ledger.obey(Action::Launch(launch())), ["Launch"]);
        ledger
    }

    fn obey(&mut self, action: Action) -> Vec<String> {
        names(self.admit(own_order(STEP, action)))
    }

    fn write(&mut self) {
        self.tell(
            STEP,
            StepEvent::Output(Output {
                stream: Stream::Stdout,
                task: 0,
                data: "x".into(),
            }),
        );
    }

    fn said(&mut self) -> String {
        let describe = |notice: Notice| match notice.news {
            StepEvent::Numbered(_, number, _) => number.to_string(),
            StepEvent::Reached(StepPhase::Barrier, contribution) => format!("Barrier{}", contribution.barrier),
            StepEvent::Reached(phase, _) => first_word(phase),
            other => first_word(other),
        };
        self.take_notices()
            .into_iter()
            .map(describe)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

#[test]
fn what_is_not_stored_is_said_again() {
    let mut ledger = Ledger::running();
    for _ in 0..3 {
        ledger.write();
    }
    for _ in 0..3 {
        ledger.tell(STEP, StepEvent::Reached(StepPhase::Barrier, Contribution::default()));
    }
    assert_eq!(ledger.said(), "1 2 3 Barrier1 Barrier2 Barrier3");
    ledger.obey(Action::Stored(2));
    ledger.detach(Timestamp::ZERO);
    ledger.write();
    ledger.tell(STEP, StepEvent::WantCredit(Rank(0)));
    ledger.tell(STEP, StepEvent::Reached(StepPhase::Finished, Contribution::default()));
    assert_eq!((ledger.said(), ledger.obey(Action::Signal(1))), (String::new(), vec![]));
    assert_eq!(ledger.obey(resume(Some(launch()))), ["Spool"]);
    assert_eq!(
        ledger.said(),
        "Replaying 3 4 WantCredit Barrier2 Barrier3 Finished Resumed"
    );
    ledger.obey(Action::Forget);
    assert!(ledger.follow().attempts.is_empty());
}

#[test]
fn nothing_is_done_twice() {
    let mut ledger = Ledger::running();
    assert!(ledger.obey(Action::Launch(launch())).is_empty());
    let once = |number| Action::Once(Series::Barrier, number, Box::new(Action::LeaveBarrier("".into())));
    assert_eq!([1, 1, 2, 1].map(|number| ledger.obey(once(number)).len()), [1, 0, 1, 0]);
    ledger.obey(Action::Abandon);
    assert_eq!(ledger.obey(resume(Some(launch()))), ["Spool"]);
    assert_eq!(ledger.said(), "Replaying Lost Resumed");
}

#[test]
fn only_the_latest_writers_of_input_are_remembered() {
    let mut ledger = Ledger::running();
    let mut is_taken = |writer| {
        let input = Box::new(Action::Input {
            tasks: None,
            data: "x".into(),
            eof: false,
        });
        let orders = ledger.admit(own_order(STEP, Action::Once(Series::Input(writer), 1, input)));
        matches!(&orders[0].action, Action::Input { data, .. } if !data.is_empty())
    };
    assert!((0..2000).all(&mut is_taken));
    assert_eq!([1999, 0].map(is_taken), [false, true]);
}

#[test]
fn an_unknown_job_is_launched_only_if_it_never_was() {
    let fresh = || Ledger::new(Rank(0), Some(Incarnation(1)));
    assert_eq!(fresh().obey(resume(Some(launch()))), ["Launch"]);
    let mut other = fresh();
    assert_eq!(other.obey(resume(None)), ["Spool"]);
    assert_eq!(other.said(), "Replaying Lost Resumed");
}

#[test]
fn the_time_limit_is_kept_only_while_the_broker_is_away() {
    let mut ledger = Ledger::running();
    let at = Timestamp::from_secs;
    ledger.obey(Action::Limit(Some(TimeLimit {
        expiration: at(10),
        kill_timeout: Duration::from_secs(5),
    })));
    assert_eq!(ledger.deadline(), None);
    ledger.detach(at(1));
    assert!(ledger.expire(at(9)).is_empty());
    assert_eq!(
        (names(ledger.expire(at(10))), ledger.deadline()),
        (vec!["Terminate".to_owned()], Some(at(15)))
    );
    ledger.obey(resume(None));
    assert_eq!(
        (ledger.said().as_str(), ledger.deadline()),
        ("Replaying Expired Resumed", None)
    );
}

#[test]
fn two_attempts_of_a_job_have_separate_entries() {
    let mut ledger = Ledger::running();
    let second = StepId::main(AttemptId {
        number: AttemptNumber(1),
        ..STEP.attempt
    });
    ledger.obey(Action::Abandon);
    assert_eq!(
        names(ledger.admit(own_order(second, Action::Launch(launch())))),
        ["Launch"]
    );
    ledger.obey(Action::Forget);
    assert_eq!(ledger.follow().attempts, [second.attempt]);
}

#[test]
fn tasks_are_paused_from_the_end_of_their_lease_until_its_renewal() {
    let at = Timestamp::from_secs;
    for mut ledger in [Ledger::running(), Ledger::new(Rank(0), None)] {
        assert!(ledger.obey(Action::RunUntil(at(5))).is_empty());
        ledger.expire(at(1));
        ledger.obey(Action::RunUntil(at(10)));
        assert_eq!((names(ledger.expire(at(9))), ledger.deadline()), (vec![], Some(at(10))));
        assert_eq!(names(ledger.expire(at(10))), ["Pause"]);
        assert_eq!(ledger.deadline(), None);
        ledger.obey(Action::RunUntil(at(15)));
        assert_eq!(
            names(ledger.expire(at(20))),
            ["Pause"],
            "a renewal that comes too late continues nothing"
        );
        ledger.obey(Action::RunUntil(at(30)));
        assert_eq!(names(ledger.expire(at(20))), ["Continue"]);
    }
}

#[test]
fn a_lease_is_not_renewed_before_the_attempt_is_resumed() {
    let mut ledger = Ledger::running();
    let at = Timestamp::from_secs;
    ledger.detach(at(1));
    ledger.obey(Action::RunUntil(at(30)));
    assert!(ledger.expire(at(20)).is_empty());
    ledger.obey(resume(None));
    ledger.obey(Action::RunUntil(at(30)));
    assert_eq!(names(ledger.expire(at(20))), ["Continue"]);
}
