// SPDX-License-Identifier: MPL-2.0
//! `flux top` on a terminal: it gives the terminal back as it was, and users' text can't control it.

use super::inside;
use super::views::TERMINAL;

/// `restored` prints whether the cursor is visible, and whether the alternate screen is on.
const RESTORED: &str = r#"
    restored() { term display-message -p 'cursor #{cursor_flag} alternate #{alternate_on}'; }
"#;

#[test]
#[ignore = "needs tmux"]
fn top_restores_the_terminal_however_it_ends() {
    let script = r#"
        for ending in q C-c C-d TERM INT QUIT HUP; do
            start "sh -c 'echo \$\$ >pid; exec flux top'"; sees JOBID
            case $ending in q|C-*) keys $ending;; *) kill -$ending $(cat pid);; esac
            sees 'ended 0'; sees ' icanon'; restored
            term rename-session done-$ending
        done | uniq -c | xargs
        term kill-server"#;
    assert_eq!(
        inside(&format!("{TERMINAL}{RESTORED}{script}")),
        "7 cursor 1 alternate 0"
    );
}

#[test]
#[ignore = "needs tmux"]
fn top_can_be_suspended_and_continued() {
    let script = r#"
        start 'bash --norc'; keys 'flux top' Enter; sees JOBID; restored
        keys C-z; sees Stopped; restored
        keys fg Enter; sees JOBID; restored
        keys q; sees Stopped; keys exit Enter; sees 'ended 0'; sees ' icanon'; term kill-server"#;
    let states = "cursor 0 alternate 1\ncursor 1 alternate 0\ncursor 0 alternate 1";
    assert_eq!(inside(&format!("{TERMINAL}{RESTORED}{script}")), states);
}

#[test]
#[ignore = "needs tmux"]
fn top_escapes_users_text_and_pages_through_the_jobs() {
    let script = r#"
        first=$(held --job-name=$'\e[2J' true); held --quiet --cc=1-40 true; last=$(held --job-name=last true)
        flux queue stop --quiet -m $'\e]0;title\a'
        start 'flux top'; sees "^> +$first .* \\\\x1b\\[2J"; sees 'stopped \(\\x1b\]0;title\\x07\)'
        keys G; sees "^> +$last"; term capture-pane -p | grep -c $first || true
        term kill-server; flux cancel --all"#;
    assert_eq!(inside(&format!("{TERMINAL}{script}")), "0");
}
