// SPDX-License-Identifier: MPL-2.0
//! Envelopes, whole and in parts.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::*;

fn with_header(header: &str, signature: &str) -> Result<(UserId, Vec<u8>), SignError> {
    unwrap(format!("{}.e30=.{signature}", BASE64.encode(header)).as_bytes())
}

#[test]
fn an_envelope_has_the_bytes_of_rfc_39() {
    let envelope = wrap(b"{}", UserId(1000));
    assert_eq!(
        envelope,
        "dmVyc2lvbgBpMQB1c2VyaWQAaTEwMDAAbWVjaGFuaXNtAHNub25lAA==.e30=.none"
    );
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
    assert_eq!(
        with_header("version\0i1\0userid\0i7\0mechanism\0snone\0", "some"),
        Err(SignError::Signature)
    );
    let munge = "version\0i1\0userid\0i7\0mechanism\0smunge\0";
    assert_eq!(
        with_header(munge, "MUNGE:x:"),
        Err(SignError::Mechanism("munge".into(), "none"))
    );
}

#[test]
fn parts_of_any_length_join_into_an_envelope() {
    for length in 0..7 {
        let text = "x".repeat(length);
        let [first, second, third] = [
            parts::opening(text.as_bytes(), UserId(3)),
            parts::middle(b"y"),
            parts::closing(b"z"),
        ];
        let (user, start) = parts::read_opening(first.as_bytes()).unwrap();
        let rest = [
            parts::read_middle(second.as_bytes()).unwrap(),
            parts::read_closing(third.as_bytes()).unwrap(),
        ];
        let whole = [start, rest.concat()].concat();
        assert_eq!(String::from_utf8_lossy(&whole).replace(' ', ""), text + "yz");
        assert_eq!(unwrap((first + &second + &third).as_bytes()), Ok((user, whole)));
    }
    assert_eq!(parts::read_middle(b"eQ=="), Err(SignError::Base64("payload")));
}

#[test]
fn terms_survive_the_header_and_come_all_or_not_at_all() {
    let plain = SignSettings::default().terms(UserId(500)).unwrap();
    assert_eq!(plain.ttl.as_secs(), 14 * 86400);
    assert_ne!(plain.uuid, SignSettings::default().terms(UserId(500)).unwrap().uuid);
    let hosts = Some("node[1-4]".parse().unwrap());
    let full = GuestTerms {
        shell: Some("/bin/x".into()),
        hosts,
        job: Some(JobId(u64::MAX)),
        ..plain.clone()
    };
    for terms in [None, Some(plain), Some(full)] {
        let header = EnvelopeHeader {
            userid: UserId(7),
            mechanism: "munge".into(),
            terms,
        };
        assert_eq!(EnvelopeHeader::decode(header.encode().as_bytes()), Ok(header));
    }
    let header = "version\0i1\0userid\0i7\0mechanism\0snone\0recipient\0i5\0";
    assert_eq!(with_header(header, "none"), Err(SignError::Header("uuid")));
}

#[test]
fn none_is_never_verified() {
    let envelope = wrap(b"{}", UserId(7));
    let verified = SignSettings::default().verify(envelope.as_bytes(), Purpose::Job, UserId(7), std::time::UNIX_EPOCH);
    assert_eq!(verified.unwrap_err(), SignError::Mechanism("none".into(), "munge"));
}

#[test]
fn settings_are_merged_and_a_wrong_one_is_named() {
    let read = |second: &str| {
        let directory = tempfile::tempdir().unwrap();
        fs::write(
            directory.path().join("a.toml"),
            "[sign]\nmax-ttl = 60\nallowed-types = ['munge']",
        )
        .unwrap();
        fs::write(directory.path().join("b.toml"), second).unwrap();
        SignSettings::from_directory(directory.path()).map_err(|error| error.to_string())
    };
    let terms = read("sign.munge.socket-path = '/s'\nterms.shell = '/bin/x'")
        .unwrap()
        .terms(UserId(1))
        .unwrap();
    assert_eq!((terms.ttl.as_secs(), terms.shell.as_deref()), (60, Some("/bin/x")));
    for (text, cause) in [
        ("sign.default-type = 'curve'", "curve"),
        ("sign.ttl = 1", "unknown field `ttl`"),
        ("[sign", "b.toml"),
    ] {
        assert!(read(text).unwrap_err().contains(cause), "{:?}", read(text));
    }
}

#[test]
fn settings_are_the_same_however_they_were_saved() {
    let utf16: Vec<u8> = "\u{feff}[sign]\r\nmax-ttl = 60\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let read = |saved: &[u8]| {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("a.toml"), saved).unwrap();
        SignSettings::from_directory(directory.path()).map(|settings| settings.terms(UserId(1)).unwrap().ttl.as_secs())
    };
    assert_eq!([read(&utf16), read(b"[sign]\rmax-ttl = 60\r")], [Ok(60), Ok(60)]);
    assert!(
        read(b"[sign]\n# caf\xe9")
            .unwrap_err()
            .to_string()
            .contains("a.toml: line 2 is not valid UTF-8")
    );
}

#[test]
fn a_path_that_others_can_change_is_not_trusted() {
    assert_eq!(site::check_path("/bin/sh".as_ref()), Ok(()));
    assert!(
        site::check_path("bin/sh".as_ref())
            .unwrap_err()
            .to_string()
            .contains("absolute")
    );
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o777)).unwrap();
    std::os::unix::fs::symlink("/bin/sh", directory.path().join("sh")).unwrap();
    let refusal = site::check_path(&directory.path().join("sh")).unwrap_err().to_string();
    assert!(refusal.contains("not trusted"), "{refusal}");
}
