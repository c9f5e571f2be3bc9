// SPDX-License-Identifier: MPL-2.0
//! Time limits and delays do not depend on the wall clock, which the times that users see do follow.

use crate::harness::Sandbox;

/// Adds the seconds in the file `step` to the wall clock of each process that loads it.
const STEPPED_CLOCK: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    static int (*real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, time), file;
    if (clock == CLOCK_REALTIME && (file = open(STEP, O_RDONLY | O_CLOEXEC)) >= 0) {
        char text[32] = "";
        if (read(file, text, sizeof text - 1) > 0) time->tv_sec += atol(text);
        close(file);
    }
    return result;
}
"#;

/// Runs a script on two brokers. In it, `step SECONDS` sets the clock.
fn with_clock(script: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.write("clock.c", STEPPED_CLOCK);
    sandbox.write(
        "script",
        format!("step() {{ echo $1 >step.new; mv step.new step; }}\n{script}"),
    );
    sandbox.outside(
        r#"cc -shared -fPIC -DSTEP="\"$PWD/step\"" -o clock.so clock.c -ldl
        LD_PRELOAD=$PWD/clock.so flux start -s2 bash -e script"#,
    )
}

#[test]
fn a_time_limit_holds_and_the_instance_ends_after_the_clock_is_set_back() {
    let script = "id=$(flux submit -t 2s --wait-event=start sleep inf); step -86400; event $id clean; field $id result";
    assert_eq!(with_clock(script), "TIMEOUT");
}

#[test]
fn a_job_keeps_its_time_and_no_node_is_lost_when_the_clock_is_set_forward() {
    let output = with_clock(
        r#"id=$(flux submit -N2 -t 1h --wait-event=start sh -c 'until test -e go; do sleep 0.02; done'); step 86400
        event $id resource-update
        left=$(flux job timeleft $id); echo $((left > 3000 && left <= 3600))
        touch go; event $id clean; field $id result
        late=$(flux submit -N2 -t 1h --wait true); field $late result
        ended=$(field $late t_inactive); age=$(($(date +%s) - ${ended%.*})); echo $((age >= -1 && age < 600))"#,
    );
    assert_eq!(output, "1\nCOMPLETED\nCOMPLETED\n1");
}
