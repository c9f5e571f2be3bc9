// SPDX-License-Identifier: MPL-2.0
//! Standard I/O, with the logs kept in memory.

use ferroflux_format::{Idset, JobId, Timestamp};
use ferroflux_job::AttemptId;
use ferroflux_wire::proto::exec::Stdin;
use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::proto::shell::{Action, Output, Sink, StepId, StepInfo, Stream};

use super::input::RECORDED_INPUT;
use super::{InheritedInput, JobInput, Logs, OutputState};
use crate::exec::context::OrderOutbox;
use crate::exec::durable::Durable;
use crate::exec::record::PendingRecord;

const JOB: JobId = JobId(1);

#[derive(Default)]
struct Store {
    record: PendingRecord,
    durable: Durable,
}

impl Store {
    fn logs(&mut self) -> Logs<'_> {
        Logs {
            record: &mut self.record,
            durable: &mut self.durable,
            now: Timestamp::from_secs(1),
        }
    }

    /// The text of the only log that was written.
    fn text(&mut self) -> String {
        match &self.record.take(JOB).unwrap().ops[..] {
            [Op::Append(_, lines)] => String::from_utf8(lines.to_bytes().to_vec()).unwrap(),
            _ => panic!("expected one log"),
        }
    }
}

/// The input of an attempt with two tasks, which follows the attempt that wrote `earlier`.
fn attempt_after(earlier: Option<&mut Store>) -> Result<(JobInput, Store), String> {
    let (mut input, mut store) = (JobInput::default(), Store::default());
    if let Some(earlier) = earlier {
        input.inherit(InheritedInput::parse(
            earlier.text().as_bytes(),
            earlier.durable.state.counts.writers.clone(),
        )?);
    }
    input.record_inherited(&mut store.logs());
    input.open(&StepInfo {
        task_count: 2,
        ..StepInfo::default()
    });
    Ok((input, store))
}

fn send(input: &mut JobInput, store: &mut Store, number: u64, data: &[u8]) -> (Vec<u8>, bool) {
    let piece = Stdin {
        id: JOB,
        ranks: None,
        data: data.to_vec().into(),
        eof: data.is_empty(),
    };
    contents(
        input
            .accept(piece, Some((7, number)), false, &mut store.logs())
            .unwrap(),
    )
}

fn contents(action: Action) -> (Vec<u8>, bool) {
    let Action::Input { data, eof, .. } = action else {
        panic!("expected input")
    };
    (data.to_vec(), eof)
}

#[test]
fn each_attempt_gets_all_input_once() {
    let (mut input, mut first) = attempt_after(None).unwrap();
    send(&mut input, &mut first, 1, b"one\xff");

    let (mut input, mut second) = attempt_after(Some(&mut first)).unwrap();
    let inherited: Vec<_> = input.take_inherited(false).into_iter().map(contents).collect();
    assert_eq!(inherited, [(b"one\xff".to_vec(), false)]);
    assert_eq!(send(&mut input, &mut second, 1, b"one\xff"), (Vec::new(), false));
    assert_eq!(send(&mut input, &mut second, 2, b"two"), (b"two".to_vec(), false));
    send(&mut input, &mut second, 3, b"");

    let (mut input, _) = attempt_after(Some(&mut second)).unwrap();
    let inherited: Vec<_> = input.take_inherited(false).into_iter().map(contents).collect();
    assert_eq!(inherited, [(b"one\xfftwo".to_vec(), true)]);
}

#[test]
fn input_that_was_not_kept_whole_is_never_given_in_part() {
    let (mut input, mut store) = attempt_after(None).unwrap();
    send(&mut input, &mut store, 1, b"start");
    assert!(input.is_all_recorded(&store.durable, &store.record));
    send(&mut input, &mut store, 2, &vec![b'x'; RECORDED_INPUT as usize]);
    assert!(!input.is_all_recorded(&store.durable, &store.record));
    assert!(attempt_after(Some(&mut store)).err().unwrap().contains("--input=FILE"));
}

#[test]
fn output_stops_at_its_limit_and_a_shared_file_is_written_by_the_first_rank() {
    let (mut store, mut outbox) = (Store::default(), OrderOutbox::default());
    let mut output = OutputState::new(StepId::main(AttemptId::first(JOB)));
    output.begin(&"3-4".parse().unwrap());
    let sinks = [Sink::Kvs, Sink::SharedFile];
    output.open(&StepInfo {
        task_count: 2,
        sinks,
        output_limit: Some(4),
        ..StepInfo::default()
    });
    for (stream, data) in [
        (Stream::Stderr, "error"),
        (Stream::Stdout, "abcdef"),
        (Stream::Stdout, "ghi"),
    ] {
        let chunk = Output {
            stream,
            task: 0,
            data: data.into(),
        };
        output.write(chunk, &mut store.logs(), &mut outbox);
    }
    output.end(&mut store.logs(), &mut outbox);

    let text = store.text();
    assert!(
        text.contains(r#""data":"abcd""#) && text.contains("5 of 9 bytes were dropped"),
        "{text}"
    );
    assert!(!text.contains("ghi") && !text.contains("error"), "{text}");
    assert!(matches!(&outbox.0[0].action, Action::Write(piece) if piece.data == "error"));
    assert!(outbox.0.iter().all(|order| order.ranks == Idset::single(3)));
}
