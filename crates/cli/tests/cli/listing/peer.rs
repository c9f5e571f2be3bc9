// SPDX-License-Identifier: MPL-2.0
//! Each implementation's commands list and read the jobs of the other's broker.

use crate::harness::Sandbox;

/// `$SERVER` is the `flux` that runs the instance, and `$READER` the other.
const SCRIPT: &str = r#"
bad=$($SERVER submit --job-name=bad sh -c 'echo said; exit 3'); $SERVER job wait-event -q $bad clean
held=$($SERVER submit --job-name=held --urgency=hold -t 5m --wait-event=priority true)
format='{name} {status_abbrev} {ntasks} {duration} {returncode}'
eventually "$READER jobs -no '{state}' $bad $held | xargs | grep -x 'INACTIVE SCHED'"
$READER jobs -ano "$format"; $READER jobs -c0 -f failed -no {name}; $READER jobs --stats-only
$READER job eventlog $bad | tail -1 | cut -d' ' -f2; $READER job wait-event $bad finish | cut -d' ' -f2-
$READER job status $bad || echo $?; $READER watch $bad 2>/dev/null || echo $?
"#;

const EXPECTED: &str = "held S 1 300.0 \nbad F 1 0.0 3\nbad
0 running, 0 completed, 1 failed, 1 pending, 0 inactive purged\nclean\nfinish status=768\n3\nsaid\n3";

#[test]
#[ignore = "needs flux-core, with the path of its flux in FERROFLUX_PEER"]
fn jobs_are_listed_and_read_in_both_directions() {
    let (ours, peer) = (env!("CARGO_BIN_EXE_flux"), std::env::var("FERROFLUX_PEER").unwrap());
    for (server, reader) in [(ours, peer.as_str()), (peer.as_str(), ours)] {
        let sandbox = Sandbox::new();
        sandbox.write("script", SCRIPT);
        let printed = sandbox.outside(&format!(
            "SERVER={server} READER={reader} {server} start bash -e script"
        ));
        assert_eq!(printed, EXPECTED, "with the broker of {server}");
    }
}
