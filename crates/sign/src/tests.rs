// SPDX-License-Identifier: MPL-2.0
//! Envelopes, whole and in parts.

use super::*;

fn with_header(header: &str, signature: &str) -> Result<(UserId, Vec<u8>), SignError> {
    unwrap(format!("{}.e30=.{signature}", BASE64.encode(header)).as_bytes())
}

#[test]
fn an_envelope_has_the_bytes_of_rfc_39() {
    let envelope = wrap(b"{}", UserId(1000));
    assert_eq!(envelope, "dmVyc2lvbgBpMQB1c2VyaWQAaTEwMDAAbWVjaGFuaXNtAHNub25lAA==.e30=.none");
    assert_eq!(unwrap(envelope.as_bytes()), Ok((UserId(1000), b"{}".to_vec())));
}

#[test]
fn header_keys_come_in_any_order_and_others_are_passed_over() {
    let header = "version\0i1\0mechanism\0snone\0made\0t2026-01-01T00:00:00Z\0userid\0i7\0";
    assert_eq!(with_header(header, "none"), Ok((UserId(7), b"{}".to_vec())));
}

#[test]
fn a_broken_envelope_is_refused_with_the_cause() {
    for envelope in ["", "a.b", "a.b.c.d"] {
        assert_eq!(unwrap(envelope.as_bytes()), Err(SignError::Shape));
    }
    assert_eq!(unwrap(b"!.e30=.none"), Err(SignError::Base64("header")));
    for (header, key) in [
        ("version\0i2\0userid\0i7\0mechanism\0snone\0", "version"),
        ("version\0i1\0userid\0s7\0mechanism\0snone\0", "userid"),
        ("version\0i1\0userid\0i-1\0mechanism\0snone\0", "userid"),
        ("version\0i1\0userid\0i7\0userid\0i0\0mechanism\0snone\0", "userid"),
        ("version\0i1\0userid\0i7\0", "mechanism"),
        ("version\0i1\0userid\0", "list of keys and values"),
    ] {
        assert_eq!(with_header(header, "none"), Err(SignError::Header(key)), "{header:?}");
    }
    assert_eq!(with_header("version\0i1\0userid\0i7\0mechanism\0snone\0", "some"), Err(SignError::Signature));
    let munge = "version\0i1\0userid\0i7\0mechanism\0smunge\0";
    assert_eq!(with_header(munge, "MUNGE:x:"), Err(SignError::Mechanism("munge".into())));
}

#[test]
fn parts_of_any_length_join_into_an_envelope() {
    for length in 0..7 {
        let text = "x".repeat(length);
        let [first, second, third] =
            [parts::opening(text.as_bytes(), UserId(3)), parts::middle(b"y"), parts::closing(b"z")];
        let (user, start) = parts::read_opening(first.as_bytes()).unwrap();
        let rest = [parts::read_middle(second.as_bytes()).unwrap(), parts::read_closing(third.as_bytes()).unwrap()];
        let whole = [start, rest.concat()].concat();
        assert_eq!(String::from_utf8_lossy(&whole).replace(' ', ""), text + "yz");
        assert_eq!(unwrap((first + &second + &third).as_bytes()), Ok((user, whole)));
    }
    assert_eq!(parts::read_middle(b"eQ=="), Err(SignError::Base64("payload")));
}
