// SPDX-License-Identifier: MPL-2.0
//! `flux top`, the timeline, and progress on a terminal.

use crate::harness::{Sandbox, assert_mentions, configured, inside};

const MACHINE: &str = r#"
[resource]
noverify = true
[[resource.config]]
hosts = "n[0-1]"
cores = "0-3"
[[resource.config]]
hosts = "n1"
properties = ["quick"]
[queues.batch]
[queues.debug]
requires = ["quick"]
[policy.jobspec.defaults.system]
queue = "batch"
"#;
const OPTIONS: &str = "-s2 --test-hosts=n[0-1]";

/// `start COMMAND` runs it in a terminal, `keys` types, and `sees TEXT` waits for the screen to have it.
pub(super) const TERMINAL: &str = r#"
    term() { tmux -f /dev/null -S "$SANDBOX/tmux" "$@"; }
    start() { term new-session -d -x 100 -y 20 "$1; echo ended \$?; stty -a | grep -o ' icanon'; exec sleep infinity"; }
    keys() { term send-keys "$@"; }
    sees() { until term capture-pane -p | grep -qE -- "$1"; do sleep 0.05; done; echo "saw $1" >&2; }
"#;

#[test]
fn top_counts_only_the_hosts_of_a_queue() {
    let machine = format!("{MACHINE}[queues.named]\nhosts = 'n0'\n[queues.inner]\nparent = 'named'\n");
    let script = "for queue in named inner batch; do flux top --once -q $queue | grep -o '0/. used'; done | xargs";
    assert_eq!(
        configured(OPTIONS, &machine, script),
        "0/1 used 0/4 used 0/1 used 0/4 used 0/2 used 0/8 used"
    );
}

#[test]
fn top_shows_the_resources_and_jobs_of_a_queue() {
    let script = "
        flux queue start --all >/dev/null
        event $(flux submit -q debug -n3 --job-name=runs sleep infinity) start
        flux queue stop -m lunch debug >/dev/null; flux submit --quiet -q debug --job-name=waits true
        flux resource drain 0
        eventually 'flux top --once | grep -q waits'
        flux top --once; flux top --once -q debug; fails flux top --once -q nope; fails flux top
        flux cancel --all";
    let all = [
        "1/2 used, 1 down",
        "3/8 used, 4 down",
        "batch: 0 running",
        "stopped (lunch)",
        "runs",
        "waits",
    ];
    let debug = [
        "queue debug",
        "1/1 used\n",
        "3/4 used\n",
        "1 running, 1 pending",
        "no queue named",
        "needs a terminal",
    ];
    assert_mentions(&configured(OPTIONS, MACHINE, script), &[all, debug].concat());
}

#[test]
#[ignore = "needs tmux"]
fn top_follows_the_jobs_and_opens_an_instance() {
    let script = r#"
        flux queue start --all >/dev/null
        flux run -q debug --job-name=over true
        start 'flux top -i 0.1'; sees '0 running, 0 pending, 1 completed'
        nested=$(flux batch -n1 --job-name=nested --wrap 'flux run --job-name=inner sleep infinity')
        sees '^>\+.* nested'
        flux submit --quiet --urgency=hold --job-name=held true; sees '^  .* held'
        keys Down; sees '^> .* held'; keys Enter; sees 'not a running instance|^> .* held'
        keys k Enter; sees "\./$nested"; sees '^> .* inner'; sees '1/1 used'
        keys q; sees '/8 used'
        keys Left d; sees '   queue debug'; sees '^> .* over'
        term resize-window -x 30 -y 8; sees '^nodes  [01]/1 used'
        keys q; sees 'ended 0'; sees ' icanon'
        term capture-pane -p | grep -c JOBID || true
        term kill-server; flux cancel --all"#;
    assert_eq!(configured(OPTIONS, MACHINE, &format!("{TERMINAL}{script}")), "0");
}

#[test]
#[ignore = "needs tmux"]
fn a_long_command_shows_progress_and_then_clears_it() {
    let script = r#"
        flux kvs put a=1; flux dump -q dump.tar; mkfifo pipe
        start 'flux restore --key=b pipe'
        exec 3>pipe; head -c 1024 dump.tar >&3; sees 'restoring 1.00 KiB'
        tail -c +1025 dump.tar >&3; exec 3>&-; sees 'ended 0'
        term capture-pane -p | grep restor; term kill-server"#;
    let shown = inside(&format!("{TERMINAL}{script}"));
    assert!(
        shown.starts_with("flux-restore: restored") && shown.lines().count() == 1,
        "{shown}"
    );
}

#[test]
#[ignore = "needs tmux"]
fn waiting_shows_progress_and_then_clears_it() {
    let script = r#"
        flux submit --quiet --flags=waitable false; held=$(flux submit --flags=waitable --urgency=hold true)
        start 'flux job wait --all; flux queue drain'; sees 'waited for 1 jobs'
        other=$(flux submit --urgency=hold true); flux job urgency $held default; sees 'until the queues are empty'
        flux cancel $other; sees 'ended 0'; term capture-pane -p | grep . | sed 's/^[^ ]*: .*/failure/'; term kill-server"#;
    assert!(inside(&format!("{TERMINAL}{script}")).starts_with("failure\nended 0"));
}

#[test]
fn the_timeline_gives_each_job_its_share_of_its_nodes() {
    let sandbox = Sandbox::new();
    sandbox.write("machine.toml", MACHINE);
    let script = "
        flux queue start --all >/dev/null
        fails flux jobs --timeline=jobs.svg
        flux run -N2 -x --job-name='<a&b>' true; flux run -q debug -n2 false || true
        flux run -n5 --job-name=uneven true
        flux submit --quiet --urgency=hold true
        eventually '! flux jobs -nf running | grep -q .'
        fails flux jobs --timeline=jobs.png
        flux jobs --timeline=jobs.svg; flux jobs --timeline=- | cmp - jobs.svg; cat jobs.svg; flux cancel --all";
    let whole = ["&lt;a&amp;b&gt;", "COMPLETED", r#"y="56.00""#, r#"height="320.00""#];
    let half = ["false", "FAILED", r#"y="216.00""#, r#"height="80.00""#];
    let uneven = ["uneven", "COMPLETED", r#"y="56.00""#, r#"height="200.00""#];
    let parts = [
        &[
            "nothing to draw",
            "only as SVG",
            "3 jobs on 2 nodes",
            "n0 (0)",
            "n1 (1)",
        ][..],
        &whole,
        &half,
        &uneven,
    ]
    .concat();
    assert_mentions(
        &sandbox.inside(&format!("{OPTIONS} --config-path=machine.toml"), script),
        &parts,
    );
}
