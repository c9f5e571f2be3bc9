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
    entries.iter().for_each(|entry| entry.append_to(&mut again));
    assert_eq!(again, log);
}

#[test]
fn a_broken_event_is_refused_with_its_line() {
    for line in [r#"{"name":"a"}"#, r#"{"timestamp":1}"#, r#"{"timestamp":1,"name":"a","context":[]}"#, "{", " "] {
        let log = format!("{{\"timestamp\":1,\"name\":\"a\"}}\n{line}\n");
        assert_eq!(eventlog::parse(log.as_bytes()).unwrap_err().line, 2, "{line}");
    }
}

#[test]
fn files_read_alike_however_they_were_saved() {
    let utf16: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in ["é\nb".as_bytes(), "\u{feff}é\r\nb".as_bytes(), "é\rb".as_bytes(), &utf16] {
        assert_eq!(text::decode(bytes).unwrap(), "é\nb");
    }
    assert_eq!(text::decode(b"a\n\xe9"), Err(text::TextError::NotUtf8 { line: 2 }));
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
