// SPDX-License-Identifier: MPL-2.0
//! Eventlogs (RFC 18), and text from people.

use ferroflux_format::eventlog::{self, Entry};
use ferroflux_format::{Timestamp, text};
use proptest::prelude::*;

#[test]
fn an_event_is_one_line_with_an_optional_context() {
    let log = b"{\"timestamp\":1552593348.073045,\"name\":\"submit\",\"context\":{\"urgency\":16}}\n\
                {\"timestamp\":1552593348.500000,\"name\":\"depend\"}\n";
    let entries = eventlog::parse(log).unwrap();
    assert_eq!(entries[0].timestamp, Timestamp::from_micros(1_552_593_348_073_045));
    let mut again = Vec::new();
    for entry in &entries {
        entry.append_to(&mut again);
    }
    assert_eq!(again, log);
}

#[test]
fn a_broken_event_is_refused_with_its_line() {
    for line in [
        r#"{"name":"a"}"#,
        r#"{"timestamp":1}"#,
        r#"{"timestamp":1,"name":"a","context":[]}"#,
        "{",
        " ",
    ] {
        let log = format!("{{\"timestamp\":1,\"name\":\"a\"}}\n{line}\n");
        assert_eq!(eventlog::parse(log.as_bytes()).unwrap_err().line, 2, "{line}");
    }
}

#[test]
fn files_read_alike_however_they_were_saved() {
    let little: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [
        "é\nb".as_bytes(),
        "\u{feff}é\r\nb".as_bytes(),
        "é\rb".as_bytes(),
        &little,
        &big,
    ] {
        assert_eq!(text::decode(bytes).unwrap(), "é\nb");
        assert_eq!(text::normalize(bytes).unwrap(), "é\nb".as_bytes());
    }
}

#[test]
fn a_file_in_another_encoding_is_refused_with_the_cause() {
    let cause = |bytes| text::decode(bytes).unwrap_err().to_string();
    assert_eq!(cause(b"a\r\n\xe9"), "line 2 is not valid UTF-8: save the file as UTF-8");
    assert_eq!(
        cause(b"\xff\xfea\0\n\0b"),
        "line 2 is not valid UTF-16LE: save the file as UTF-8"
    );
    // UTF-16 of either byte order without a mark, and UTF-32 with one.
    for bytes in [&b"a\0\n\0"[..], b"\0a\0\n", b"\xff\xfe\0\0a\0\0\0"] {
        assert_eq!(text::decode(bytes), Err(text::TextError::Nul));
        assert_eq!(text::normalize(bytes), Err(text::TextError::Nul));
    }
}

#[test]
fn paths_and_scripts_keep_bytes_that_are_not_unicode() {
    assert_eq!(text::normalize(b"caf\xe9\r\n\0\xff").unwrap(), &b"caf\xe9\n\0\xff"[..]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_event_survives_a_log(micros in 1..1u64 << 51, name in "(?s).{1,8}", key in "(?s).{0,8}") {
        let mut entry = Entry::new(Timestamp::from_micros(micros), name);
        entry.context.insert(key, u64::MAX.into());
        let mut log = Vec::new();
        entry.append_to(&mut log);
        entry.append_to(&mut log);
        prop_assert_eq!(eventlog::parse(&log).unwrap(), [entry.clone(), entry]);
    }

    #[test]
    fn escaped_text_is_safe_on_a_terminal(name in "(?s).{0,16}") {
        prop_assert!(!text::escape(&name).contains(text::is_unsafe));
    }
}
