// SPDX-License-Identifier: MPL-2.0
//! Starting instances, and the broker's own commands.

use crate::harness::{assert_mentions, outside};

#[test]
fn a_misspelt_command_suggests_the_right_one() {
    assert_mentions(&outside("fails flux getatr size"), &["did you mean `flux getattr`"]);
}
