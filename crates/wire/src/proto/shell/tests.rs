// SPDX-License-Identifier: MPL-2.0
//! Messages from older and newer releases, which are written here as tuples with the same layout.

use std::time::Duration;

use ferroflux_format::Idset;

use super::*;
use crate::Body;

const STEP: StepId = StepId::main(AttemptId::first(JobId(7)));
const NEW_VARIANT: u32 = 1000;
const NEW_TAG: u32 = 1000;

fn encode(value: impl Serialize) -> Vec<u8> {
    postcard::to_extend(&value, Vec::new()).unwrap()
}

fn batch(frames: &[Vec<u8>]) -> Option<Bytes> {
    let mut bytes = Vec::new();
    for frame in frames {
        bytes.extend((frame.len() as u32).to_le_bytes());
        bytes.extend(frame);
    }
    Some(bytes.into())
}

fn order(action: impl Serialize) -> Vec<u8> {
    encode((STEP, Idset::single(3), Some(5_u32), action))
}

/// The number by which a value's variant is written.
fn variant_of(value: impl Serialize) -> u32 {
    postcard::from_bytes(&encode(value)).unwrap()
}

#[test]
fn an_unknown_order_keeps_its_query_and_the_next_order_is_read() {
    let once = variant_of(Action::Once(Series::Barrier, 1, Box::new(Action::Flush)));
    let new_action = (NEW_VARIANT, "with data");
    let frames = [
        order(new_action),
        order((once, Series::Barrier, 2_u64, new_action)),
        order(Action::Signal(9)),
    ];
    let Orders(orders) = Orders::decode(batch(&frames)).unwrap();
    assert!(matches!(
        orders[0],
        Order {
            step: STEP,
            query: Some(5),
            action: Action::Unknown,
            ..
        }
    ));
    assert!(matches!(&orders[1].action, Action::Once(_, 2, inner) if matches!(**inner, Action::Unknown)));
    assert!(matches!(orders[2].action, Action::Signal(9)));
}

#[test]
fn an_unknown_notice_is_skipped_and_is_not_passed_on_as_another() {
    let frames = [
        encode((STEP, NEW_VARIANT, "with data")),
        encode((STEP, StepEvent::Warned)),
    ];
    let forwarded = Notices::decode(batch(&frames)).unwrap().encode();
    let Notices(notices) = Notices::decode(forwarded).unwrap();
    assert!(matches!(
        notices[..],
        [
            Notice {
                news: StepEvent::Unknown,
                ..
            },
            Notice {
                news: StepEvent::Warned,
                ..
            }
        ]
    ));
    assert_eq!(
        [variant_of(StepEvent::Unknown), variant_of(Action::Unknown)],
        [u32::MAX; 2]
    );
}

#[test]
fn unknown_extensions_are_skipped_and_absent_ones_have_their_default() {
    let usage = Some(Usage {
        cpu_time: Duration::from_secs(2),
        max_rss: 4096,
    });
    let task = |list: Vec<u8>| (1_u32, Rank(2), 3_u32, Some(WaitStatus::SUCCESS), list);
    let newer = [encode((NEW_TAG, encode("new"))), encode((1_u32, encode(usage)))].concat();
    let tasks: Vec<StartedTask> = postcard::from_bytes(&encode(vec![task(newer), task(Vec::new())])).unwrap();
    let expected = StartedTask {
        rank: 1,
        broker: Rank(2),
        pid: 3,
        status: Some(WaitStatus::SUCCESS),
        usage,
    };
    assert_eq!(
        tasks,
        [
            expected,
            StartedTask {
                usage: None,
                ..expected
            }
        ]
    );
    assert_eq!(postcard::from_bytes::<StartedTask>(&encode(expected)), Ok(expected));
}

#[test]
fn each_extensible_struct_ends_with_its_list() {
    fn check<T: Default + Serialize + serde::de::DeserializeOwned>() {
        let mut bytes = encode(T::default());
        assert_eq!(bytes.pop(), Some(0));
        bytes.extend(encode((encode((NEW_TAG, encode("new"))), "next")));
        assert_eq!(postcard::from_bytes::<(T, String)>(&bytes).unwrap().1, "next");
    }
    check::<Launch>();
    check::<StepInfo>();
    check::<Contribution>();
}

#[test]
fn a_damaged_batch_is_an_error() {
    let whole = batch(&[order(Action::Remark("text".into()))]).unwrap();
    for length in 1..whole.len() {
        assert!(Orders::decode(Some(whole.slice(..length))).is_err(), "{length}");
    }
    assert!(Orders::decode(batch(&[order(variant_of(Action::Signal(9)))])).is_err());
}

#[test]
fn a_stored_task_without_usage_keeps_its_json() {
    let text = r#"{"rank":0,"broker":1,"pid":2,"status":0}"#;
    assert_eq!(
        serde_json::to_string(&serde_json::from_str::<StartedTask>(text).unwrap()).unwrap(),
        text
    );
}

#[test]
fn two_ranges_need_one_version_in_common() {
    let range = |oldest, newest| VersionRange { oldest, newest };
    let others = [range(1, 2), range(1, 3), range(4, 4), range(5, 9), range(6, 9)];
    assert_eq!(
        others.map(|other| range(3, 5).overlaps(other)),
        [false, true, true, true, false]
    );
}
