// SPDX-License-Identifier: MPL-2.0
//! Arguments and variables that are any bytes, and the parts that a jobspec is cut into around its environment.

use ferroflux_jobspec::{ByteString, Environment, Jobspec, Slots, redact};
use proptest::prelude::*;

/// Bytes among which broken UTF-8 and the escapes' own characters are common.
fn bytes() -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![
        (1..=255u8).prop_map(|byte| vec![byte]),
        "[a\"\\\\é\u{10ff7f}-\u{10ff81}\u{10ffff}]".prop_map(String::into_bytes),
    ];
    prop::collection::vec(piece, 0..6).prop_map(|pieces| pieces.concat())
}

fn environment(names: &'static str) -> impl Strategy<Value = Environment> {
    let variable = (names, bytes()).prop_map(|(name, value)| (name.as_str().into(), ByteString::from_bytes(&value)));
    prop::collection::vec(variable, 0..3).prop_map(Environment::from_iter)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_bytes_survive_json(bytes in bytes()) {
        let json = serde_json::to_string(&ByteString::from_bytes(&bytes)).unwrap();
        prop_assert_eq!(serde_json::from_str::<ByteString>(&json).unwrap().to_bytes().into_owned(), bytes);
    }

    #[test]
    fn parts_join_into_a_jobspec_that_splits_again(common in environment("[A-C]"), own in environment("[X-Z]")) {
        let mut jobspec = Jobspec::from_command(["app"], Slots::default());
        let redacted = jobspec.to_json();
        let (head, body) = (redact::head(&common), redact::body(&redacted).unwrap());
        let has_variables = redact::read_head(&head).unwrap();
        let variables = redact::variables(&own, has_variables);
        prop_assert_eq!(redact::read_variables(&variables, has_variables), Ok(()));
        prop_assert_eq!(&redact::read_body(&body).unwrap(), &redacted);

        let whole = [head, variables, body].concat();
        let mut both = common;
        both.append(&mut own.clone());
        jobspec.attributes.system.environment = Some(both);
        prop_assert_eq!(Jobspec::from_json(&whole).unwrap(), jobspec);
        prop_assert_eq!(redact::split(&whole).unwrap().redacted, redacted);
    }
}
