// SPDX-License-Identifier: MPL-2.0
//! Durations (RFC 23), counts (RFC 45) and sizes.

use ferroflux_format::{Count, duration, size};
use proptest::prelude::*;

#[test]
fn the_vectors_of_rfc_23_parse() {
    let finite = [
        ("2ms", 0.002),
        ("0.1s", 0.1),
        ("30", 30.0),
        ("1.2h", 4320.0),
        ("5m", 300.0),
        ("0s", 0.0),
        ("5d", 432e3),
    ];
    for (text, seconds) in finite
        .into_iter()
        .chain(["inf", "INF", "infinity"].map(|text| (text, f64::INFINITY)))
    {
        assert_eq!(duration::parse(text), Ok(seconds), "{text}");
    }
    for text in ["", "s", "-1s", "nan", "nans", "infs", "1 s", "1w", "1e999", "1:30"] {
        assert!(duration::parse(text).is_err(), "{text}");
    }
}

#[test]
fn a_count_accepts_the_steps_of_its_range() {
    for (text, accepted) in [
        ("4", &[4][..]),
        ("1-5:2", &[1, 3, 5]),
        ("[1-4:2:*]", &[1, 2, 4]),
        ("2+:2:^", &[2, 4, 16]),
        ("19+", &[19, 20]),
        ("4,9,16", &[4, 9, 16]),
    ] {
        let count: Count = text.parse().unwrap();
        assert_eq!(
            (0..=20).filter(|&amount| count.accepts(amount)).collect::<Vec<_>>(),
            accepted,
            "{text}"
        );
    }
    for text in [
        "", "0", "01", "4-2", "1+:0", "1+:1:*", "1+:2:^", "1-4:2:/", "0,1", "4:2",
    ] {
        assert!(text.parse::<Count>().is_err(), "{text}");
    }
}

#[test]
fn sizes_are_in_powers_of_1024() {
    assert_eq!(
        ["512", "4k", "1.5MiB", "2GB"].map(|text| size::parse(text).unwrap()),
        [512, 4 << 10, 3 << 19, 2 << 30]
    );
    assert!(
        ["", "G", "-1", "1X", "16E", "nan"]
            .iter()
            .all(|text| size::parse(text).is_err())
    );
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_duration_survives_to_six_digits(exponent in -5.0..9.0f64) {
        let seconds = 10f64.powf(exponent);
        prop_assert!((duration::parse(&duration::format(seconds)).unwrap() / seconds - 1.0).abs() < 1e-5);
    }

    #[test]
    fn a_count_survives_text_and_json(text in r"[2-9]((\+|-[1-9][0-9])(:[2-4](:[+*^])?)?|,1[0-9],2[0-9])?") {
        let count: Count = text.parse().unwrap();
        prop_assert_eq!(&count.to_string().parse::<Count>().unwrap(), &count);
        prop_assert_eq!(serde_json::from_value::<Count>(serde_json::to_value(&count).unwrap()).unwrap(), count);
    }
}
