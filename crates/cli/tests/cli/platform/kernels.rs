// SPDX-License-Identifier: MPL-2.0
//! Linux 4.18, containers that forbid what came after it, and machines with many processors.

use super::refusing;
use crate::harness::assert_mentions;

/// A broad sample of what an instance does. The broker is killed in the middle, while a job runs.
const SAMPLE: &str = r#"
    cat >first.sh <<'END'
flux run -N2 -n2 sh -c 'echo task $FLUX_TASK_RANK' | sort
flux run -N2 -n2 flux pmi barrier >/dev/null
flux run sh -c 'exit 3' 2>/dev/null || echo exit $?
flux run --mem=100M echo limited
flux run -o pty sh -c 'test -t 0 && echo terminal' | tr -d '\r'
id=$(flux submit sh -c 'trap "echo signalled; exit 0" USR1; echo >ready; while :; do sleep 0.05; done')
eventually 'test -s ready'; flux job kill -s USR1 $id; flux job attach $id 2>/dev/null
id=$(flux submit --mem=100M sh -c 'setsid sleep inf & echo $! >orphan; wait')
eventually 'test -s orphan'; flux cancel $id; event $id clean; field $id result
eventually "! test -e /proc/$(cat orphan)"
flux job status $(flux batch -n1 --output=nested --wrap flux run echo nested); cat nested
flux exec -r1 flux getattr rank
flux submit sh -c 'echo >up; until test -e go; do sleep 0.02; done; echo survived' >id
eventually 'test -s up'; kill -9 $(flux exec -l flux getattr broker.pid | sort -n | cut -d' ' -f2)
END
    options='-s2 -Sstatedir=state'
    flux start $options bash -e first.sh || test $? = 137 -o $? = 129
    touch go; flux start $options flux job attach $(cat id)"#;

#[test]
fn nothing_needs_a_kernel_after_4_18() {
    for system in ["old-kernel", "container"] {
        assert_eq!(
            refusing(system, SAMPLE),
            "task 0\ntask 1\nexit 3\nlimited\nterminal\nsignalled\nCANCELED\nnested\n1\nsurvived",
            "{system}"
        );
    }
}

#[test]
fn inherited_descriptors_reach_no_program_without_close_range() {
    let script = r#"
        exec 7</dev/null 251</dev/null
        export list='for fd in 7 251; do test ! -e /proc/$$/fd/$fd || echo $fd; done; echo checked'
        flux start sh -c "$list"';for command in run exec; do flux $command sh -c "$list"; done'"#;
    for system in ["old-kernel", "container"] {
        assert_eq!(refusing(system, script), "checked\nchecked\nchecked", "{system}");
    }
}

#[test]
fn tasks_are_bound_where_the_kernel_has_more_than_1024_processors() {
    let script = r#"
        cpus='grep Cpus_allowed_list /proc/self/status'
        test "$(flux start flux run -o cpu-affinity=off $cpus)" = "$($cpus)"
        flux start flux run -o cpu-affinity=verbose $cpus 2>&1 | awk '{print $NF}' | uniq -c | awk '{print $1}'"#;
    // The processors that the shell host names are those that the task has.
    assert_eq!(refusing("small-masks", script), "2");
}

#[test]
fn a_failed_discovery_ends_the_instance_with_its_cause() {
    let output = refusing("affinity", "fails flux start flux run true");
    assert_mentions(&output, &["discovery", "Operation not permitted"]);
}
