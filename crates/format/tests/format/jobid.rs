// SPDX-License-Identifier: MPL-2.0
//! Job ids (RFC 19).

use ferroflux_format::jobid::{Encoding, Generator};
use ferroflux_format::{JobId, Timestamp};
use proptest::prelude::*;

const EXAMPLE: [(Encoding, &str); 7] = [
    (Encoding::Decimal, "6731191091817518"),
    (Encoding::F58Plain, "fuZZybuNNy"),
    (Encoding::Hex, "0x17e9fb8df16c2e"),
    (Encoding::DotHex, "0017.e9fb.8df1.6c2e"),
    (Encoding::Kvs, "job.0017.e9fb.8df1.6c2e"),
    (Encoding::Words, "reform-remote-galileo--heart-package-academy"),
    (Encoding::Emoji, "🚹💂🙌😳💱🏃"),
];

#[test]
fn the_examples_of_rfc_19_convert() {
    let id = JobId(6_731_191_091_817_518);
    assert_eq!(" ƒuZZybuNNy\n".parse(), Ok(id));
    for (encoding, text) in &EXAMPLE[..6] {
        assert_eq!((id.encode(*encoding).as_str(), text.parse()), (*text, Ok(id)));
    }
    let (encoding, emoji) = EXAMPLE[6];
    assert_eq!(emoji.parse::<JobId>().unwrap().encode(encoding), emoji);
    for text in [
        "ƒZemgA8Bzf",
        "0xedaf97d000000",
        "000e.daf9.7d00.0000",
        "random-idea-yoyo--sugar-printer-academy",
    ] {
        assert_eq!(text.parse(), Ok(JobId(0x000e_daf9_7d00_0000)), "{text}");
    }
}

#[test]
fn what_is_no_id_is_refused() {
    let too_large = [
        "18446744073709551616",
        "0x10000000000000000",
        "fzzzzzzzzzzzz",
        "10000.0.0.0",
    ];
    for text in [
        "",
        "ƒ",
        "0x",
        "ƒ0OIl",
        "+1",
        "-",
        "1.2.3",
        "hungry-hippo-white-elephant",
    ]
    .into_iter()
    .chain(too_large)
    {
        assert!(text.parse::<JobId>().is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn an_id_survives_every_encoding(number in any::<u64>(), shift in 0..=64u32) {
        let id = JobId(number.unbounded_shr(shift));
        for encoding in EXAMPLE.map(|(encoding, _)| encoding).into_iter().chain([Encoding::F58]) {
            prop_assert_eq!(id.encode(encoding).parse(), Ok(id));
        }
    }

    #[test]
    fn ids_increase_whatever_the_clock_does(
        highest in 0..1u64 << 60,
        bursts in prop::collection::vec((0..5000u64, 0..1500usize), 1..4),
    ) {
        let mut last = JobId(highest);
        let mut generator = Generator::new(7, last, Timestamp::from_micros(2000)).unwrap();
        for (micros, count) in bursts {
            for id in (0..count).map(|_| generator.next(Timestamp::from_micros(micros)).unwrap()) {
                prop_assert!(id > last && (id.0 >> 10) % u64::from(Generator::LIMIT) == 7);
                last = id;
            }
        }
    }
}
