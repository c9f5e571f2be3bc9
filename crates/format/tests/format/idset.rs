// SPDX-License-Identifier: MPL-2.0
//! Sets of ids (RFC 22).

use std::collections::BTreeSet;

use ferroflux_format::Idset;
use proptest::collection::btree_set;
use proptest::prelude::*;

#[test]
fn the_forms_of_rfc_22_are_one_set() {
    for text in ["1,2,3,5,6,42", "1-3,5-6,42", "[1-3,5-6,42]"] {
        assert_eq!(text.parse::<Idset>().unwrap().to_string(), "1-3,5-6,42");
    }
    assert!(["", "[]"].iter().all(|text| text.parse::<Idset>().unwrap().is_empty()));
}

#[test]
fn what_rfc_22_rules_out_is_refused() {
    for text in [
        "3-3",
        "2,1",
        "1,1",
        "01",
        "1, 2",
        "3-1",
        "1-",
        "-1",
        "+1",
        "1,",
        "[1",
        "a",
        "4294967296",
        "1-4,3",
    ] {
        assert!(text.parse::<Idset>().is_err(), "{text}");
    }
}

fn ids() -> impl Strategy<Value = BTreeSet<u32>> {
    btree_set(prop_oneof![0..40u32, u32::MAX - 5..u32::MAX], 0..30)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_set_survives_its_text(ids in ids()) {
        let set: Idset = ids.iter().rev().copied().collect();
        prop_assert!(set.to_string().parse::<Idset>().unwrap().iter().eq(ids));
    }

    #[test]
    fn the_algebra_is_that_of_plain_sets(a in ids(), b in ids()) {
        let [left, right] = [&a, &b].map(|ids| ids.iter().copied().collect::<Idset>());
        prop_assert!(left.union(&right).iter().eq(&a | &b));
        prop_assert!(left.intersection(&right).iter().eq(&a & &b));
        prop_assert!(left.difference(&right).iter().eq(&a - &b));
        prop_assert_eq!((left.is_subset(&right), left.is_disjoint(&right)), (a.is_subset(&b), a.is_disjoint(&b)));
        for (position, &id) in a.iter().enumerate() {
            prop_assert_eq!((left.nth(position), left.position(id)), (Some(id), Some(position)));
        }
    }

    #[test]
    fn edits_keep_one_form_for_each_set(edits in prop::collection::vec((any::<bool>(), 0..40u32, 0..6u32), 0..30)) {
        let (mut set, mut model) = (Idset::new(), BTreeSet::new());
        for (insert, first, more) in edits {
            if insert {
                set.insert_range(first..=first + more);
                model.extend(first..=first + more);
            } else {
                set.remove_range(first..=first + more);
                model.retain(|id| !(first..=first + more).contains(id));
            }
        }
        prop_assert_eq!(set.len(), model.len());
        prop_assert_eq!(set, model.into_iter().collect::<Idset>());
    }
}
