// SPDX-License-Identifier: MPL-2.0
//! Lists of hosts (RFC 29).

use ferroflux_format::Hostlist;
use proptest::prelude::*;

fn expand(text: &str) -> String {
    text.parse::<Hostlist>().unwrap().iter().collect::<Vec<_>>().join(",")
}

#[test]
fn the_vectors_of_rfc_29_expand() {
    for (text, hosts) in [
        ("", ""),
        ("foox,fooy,fooz", "foox,fooy,fooz"),
        ("[1-3,5-6]", "1,2,3,5,6"),
        ("foo[1-5]", "foo1,foo2,foo3,foo4,foo5"),
        ("foo[0-4]-eth2", "foo0-eth2,foo1-eth2,foo2-eth2,foo3-eth2,foo4-eth2"),
        ("foo1,foo1,foo1", "foo1,foo1,foo1"),
        ("[00-02]", "00,01,02"),
        ("[00-2]", "00,01,02"),
        ("foo[1,1,2,1]", "foo1,foo1,foo2,foo1"),
    ] {
        assert_eq!(expand(text), hosts);
    }
}

#[test]
fn padding_belongs_to_each_range_and_brackets_may_follow_each_other() {
    assert_eq!(expand("[005,4,11-13]"), "005,4,11,12,13");
    assert_eq!(expand("r[1-2]n[09-10] x"), "r1n09,r1n10,r2n09,r2n10,x");
}

#[test]
fn broken_or_huge_lists_are_refused() {
    for text in [
        "n[3-1]",
        "n[1-",
        "n]",
        "n[[1]]",
        "n[]",
        "n[a]",
        "é",
        "n[0-99999999999]",
        "[0-9999]a[0-9999]b[0-9999]",
    ] {
        assert!(text.parse::<Hostlist>().is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_names_survive_the_compact_form(names in prop::collection::vec("(n|n1-|)(0{0,2}(8|9|10|11|99|100)|9{20}|x)", 0..12)) {
        let list: Hostlist = names.iter().collect::<Hostlist>().to_string().parse().unwrap();
        prop_assert_eq!(&list.iter().collect::<Vec<_>>(), &names);
        for (index, name) in names.iter().enumerate() {
            prop_assert_eq!(list.get(index), Some(name.clone()));
            prop_assert_eq!(list.position(name), names.iter().position(|other| other == name));
        }
    }

    #[test]
    fn any_text_is_refused_or_survives(text in r"([an ,\[\]-]|[019]{1,2}|\[0?[0-9]-1[0-2]\]){0,6}") {
        if let Ok(list) = text.parse::<Hostlist>() {
            prop_assert!(list.to_string().parse::<Hostlist>().unwrap().iter().eq(list.iter()));
        }
    }
}
