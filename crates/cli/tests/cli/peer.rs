// SPDX-License-Identifier: MPL-2.0
//! Ferroflux and flux-core, both ways: commands, nesting, and flux-core's scheduler, shell and modules in our instance.
//!
//! Each test needs flux-core, with the path of its `flux` in `FERROFLUX_PEER`. One needs Fluxion too, with
//! its build directory or prefix in `FERROFLUX_FLUXION`.

use crate::harness::{Sandbox, assert_mentions};

const OURS: &str = env!("CARGO_BIN_EXE_flux");

fn peer() -> String {
    std::env::var("FERROFLUX_PEER").expect("FERROFLUX_PEER is the path of flux-core's flux")
}

/// Runs a script in an instance of two brokers. `$OURS` and `$PEER` are the two commands, and `$PREFIX` the peer's.
fn under(start: &str, script: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.write("script", script);
    let variables = format!(
        "export OURS={OURS} PEER={} FLUX_URI_RESOLVE_LOCAL=t; export PREFIX=${{PEER%/bin/flux}}",
        peer()
    );
    sandbox.outside(&format!("{variables}; {start} start -s2 bash -e script"))
}

const COMMANDS: &str = r#"
$F run -N2 --label-io printenv FLUX_TASK_RANK | sort
echo typed | $F run cat
$F run sh -c 'exit 3' 2>/dev/null || echo $?
id=$($F submit --wait-event=start --job-name=long sleep inf)
eventually "$F jobs -no '{name} {state}' | grep -x 'long RUN'"
$F resource list -s allocated -no '{nnodes} {ncores}'
$F cancel $id; $F job attach $id 2>/dev/null || echo $?
$F submit --cc=1-3 --quiet --watch echo {cc} | sort | xargs
id=$($F submit echo over); $F job wait-event -q $id clean; $F job attach $id
$F kvs put a.b=value; $F kvs ls a; $F kvs get a.b; $F kvs unlink -R a
$F exec -r1 flux getattr rank
"#;

const ANSWERS: &str = "0: 0\n1: 1\ntyped\n3\n1 1\n143\n1 2 3\nover\nb\nvalue\n1";

#[test]
#[ignore = "needs flux-core"]
fn its_commands_use_our_broker() {
    assert_eq!(under("$OURS", &format!("F=$PEER{COMMANDS}")), ANSWERS);
}

#[test]
#[ignore = "needs flux-core"]
fn our_commands_use_its_broker() {
    assert_eq!(under("$PEER", &format!("F=$OURS{COMMANDS}")), ANSWERS);
}

#[test]
#[ignore = "needs flux-core"]
fn each_runs_as_a_job_of_the_other() {
    let script = r#"
        id=$($OUTER submit -N2 -t1h $INNER start sh -c 'touch ready; exec sleep inf')
        eventually '[[ -e ready ]]'
        inner=$($OUTER uri --local $id)
        for F in $OUTER $INNER; do FLUX_URI=$inner $F run -N2 $F getattr instance-level | xargs; done
        FLUX_URI=$inner $INNER resource list -s free -no '{nnodes}'
        FLUX_URI=$inner $INNER run $INNER job timeleft | awk '{ print ($1 > 3000 && $1 <= 3600) }'
        FLUX_URI=$inner $INNER shutdown --quiet; $OUTER job wait-event -q $id clean"#;
    for (outer, inner) in [("$OURS", "$PEER"), ("$PEER", "$OURS")] {
        assert_eq!(
            under(outer, &format!("OUTER={outer} INNER={inner}{script}")),
            "1 1\n1 1\n2\n1",
            "in {outer}"
        );
    }
}

/// Puts the modules at these paths in the place of our scheduler and back again, each time under a running job.
/// No job waits for a drained node, since Fluxion denies such a job, under flux-core's broker too.
fn replace_scheduler(start: &str, modules: &str) {
    let script = r#"
        held=$(flux submit -N1 -t1h --exclusive --wait-event=start sleep inf)
        flux module remove sched; for module in "${modules[@]}"; do flux module load $module; done
        flux run -N1 flux getattr rank
        fails flux run -N3 true
        both=$(flux submit -N2 -t1m --wait-event=priority echo both)
        never=$(flux submit -N2 -t1m --wait-event=priority true); flux cancel $never; event $never clean
        field $both state; flux cancel $held; flux job attach $both | xargs; event $both clean
        for rank in 0 1; do flux resource drain $rank; flux run -N1 flux getattr rank; flux resource undrain $rank; done
        kept=$(flux submit -N1 -t1h --exclusive --wait-event=start sleep inf)
        for module in $(basename -a "${modules[@]%.*}" | tac); do flux module remove $module; done
        flux module load sched
        flux resource list -s allocated -no '{nnodes}'; flux run -N1 echo ours; flux cancel $kept"#;
    let output = under(start, &format!("modules=({modules}){script}"));
    assert_mentions(&output, &["1\n", "unsatisfiable", "\nSCHED\nboth both\n1\n0\n1\nours"]);
}

#[test]
#[ignore = "needs flux-core"]
fn its_scheduler_takes_over_from_ours_and_hands_back() {
    replace_scheduler("$OURS", "$PREFIX/lib/flux/modules/sched-simple.py");
}

#[test]
#[ignore = "needs flux-core and Fluxion"]
fn fluxion_takes_over_from_ours_and_hands_back() {
    let tree =
        std::env::var("FERROFLUX_FLUXION").expect("FERROFLUX_FLUXION is a directory with Fluxion's modules below");
    let modules =
        ["resource", "qmanager"].map(|name| format!("$(find {tree} -name sched-fluxion-{name}.so | head -1)"));
    replace_scheduler("FLUX_MODULE_LOADER=$PEER $OURS", &modules.join(" "));
}

#[test]
#[ignore = "needs flux-core"]
fn its_c_module_runs_under_our_broker() {
    let script = r#"
        flux module load $PREFIX/lib/flux/modules/cron.so
        $PEER cron interval 1h true >/dev/null; $PEER cron list | grep -c Active
        flux module remove cron"#;
    assert_eq!(under("$OURS", script), "1");
}

#[test]
#[ignore = "needs flux-core"]
fn its_job_shell_spans_our_nodes() {
    let script =
        "flux run -N2 -S exec.job_shell=$PREFIX/libexec/flux/flux-shell printenv FLUX_TASK_RANK | sort | xargs";
    assert_eq!(under("$PEER env $OURS", script), "0 1");
}

#[test]
#[ignore = "needs flux-core"]
fn our_commands_do_not_wait_for_a_log_that_its_job_never_wrote() {
    let script = r#"
        never=$($OURS submit --urgency=hold true); $OURS cancel $never; $OURS job wait-event -q $never clean
        over=$($OURS submit true); $OURS job wait-event -q $over clean
        fails $OURS job attach $never; fails $OURS watch $never
        for id in $never $over; do
            for path in guest.missing missing; do fails $OURS job wait-event --waitcreate -p $path $id x; done
        done | wc -l"#;
    assert_mentions(&under("$PEER", script), &["cancel", "cancel", "\n4"]);
}

/// flux-core's `flux alloc` exits with 1 for any failure.
#[test]
#[ignore = "needs flux-core and tmux"]
fn an_interactive_alloc_of_each_gets_a_terminal_from_the_other() {
    let script = r#"
        terminal() { tmux -f /dev/null -S tmux.socket "$@"; }
        shows() { eventually "terminal capture-pane -p | grep '$1'"; }
        terminal new-session -d -x 91 -y 23 "PS1=ready: SHELL=/bin/sh $F alloc -n1; echo status \$?; sleep inf"
        shows ready:
        terminal send-keys 'echo level $(flux getattr instance-level) size $(stty size)' Enter
        shows 'level 1 size 23 91'
        terminal send-keys 'exit 3' Enter; shows 'status [13]'
        id=$(flux job last); event $id clean; field $id returncode; terminal kill-server"#;
    for (broker, command) in [("$OURS", "$PEER"), ("$PEER", "$OURS")] {
        assert_eq!(under(broker, &format!("F={command}{script}")), "3", "in {broker}");
    }
}
