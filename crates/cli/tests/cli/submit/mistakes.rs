// SPDX-License-Identifier: MPL-2.0
//! Command lines that would run something other than what was meant, and the messages for them.

use crate::harness::{assert_mentions, inside, outside};

#[test]
fn slurms_options_lead_to_ours() {
    let output = outside(
        "fails flux run --cpus-per-task=2 true; fails flux submit --cpus-per-task 2 true
         fails flux bulksubmit -p long true; fails flux alloc --cpus-per-task=2; fails flux run --gres=gpu:2 true
         fails flux submit --output=out.%j true; flux submit --dry-run --output=a%A0b true >/dev/null
         printf '#!/bin/sh\\n#flux: --ntasks=2\\n' | fails flux batch",
    );
    let cores = "no option --cpus-per-task: use --cores-per-task";
    assert_mentions(
        &output,
        &[
            cores,
            cores,
            "--queue",
            "--cores-per-slot",
            "--gpus-per-task",
            "write {{id}}",
            "line 2: there is no option --ntasks: use --nslots",
        ],
    );
}

#[test]
fn a_script_with_directives_is_not_run_on_one_core_by_mistake() {
    let output = outside(
        r"printf '#!/bin/sh\n# why\n#flux: -N4\ntrue\n' >batch.sh; printf '#!/bin/sh\ncat <<E\n#flux: -N4\nE\n' >writer.sh
        fails flux submit --dry-run --cc=1-2 ./batch.sh; fails flux run --dry-run ./batch.sh
        flux bulksubmit --dry-run -n2 ./batch.sh {} ::: a b 2>&1 | grep -c warning
        flux run --dry-run ./writer.sh 2>&1 >/dev/null",
    );
    assert_mentions(
        &output,
        &[
            "flux-submit: ./batch.sh: line 3 is a directive",
            "flux-run: ",
            "`flux batch`",
        ],
    );
    assert!(output.ends_with("\n1"), "{output}");
}

#[test]
fn every_list_of_inputs_must_be_used() {
    let output = outside(
        "fails flux bulksubmit --dry-run echo ::: a b; fails flux bulksubmit --dry-run echo {} ::: a b ::: 1 2
         for use in '--log={} true' '--job-name={} true' 'echo {seq}'; do flux bulksubmit --dry-run $use ::: a b; done | wc -l",
    );
    assert_mentions(
        &output,
        &[
            "list 1 are not used: write {0}",
            "list 2 are not used: write {1}",
            "\n6",
        ],
    );
}

#[test]
fn commands_that_wait_name_the_signal() {
    let output = inside(
        "flux submit --quiet --wait --flags=waitable sh -c 'kill -USR2 $$' 2>&1 || echo $?
         flux job wait 2>&1 >/dev/null || flux job status -v $(flux job last) 2>&1 || flux watch --all 2>&1 || true",
    );
    let signal = "exit code 140 (User defined signal 2)";
    assert_mentions(&output, &[signal, "140\n", signal, signal, signal]);
}

#[test]
fn a_shell_option_overrides_the_default_file_of_a_batch_job() {
    let output = inside(
        "flux job attach $(flux batch -n1 -o output.stdout.type=kvs --wrap echo kept); find -name \\*.out ! -name .out",
    );
    assert_eq!(output, "kept");
}

#[test]
fn an_instance_takes_gpus_by_the_node() {
    let output = outside(
        r#"flux batch -N2 --gpus-per-node=4 --dry-run --wrap true | grep -o '"gpu","count":4'
        fails flux alloc -N2 -n4 --gpus-per-node=4; fails flux alloc -N2 --gpus=4"#,
    );
    assert_mentions(
        &output,
        &[
            "\"count\":4",
            "cannot be used with",
            "no option --gpus: use --gpus-per-slot",
        ],
    );
}
