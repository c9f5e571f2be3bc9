// SPDX-License-Identifier: MPL-2.0
//! Many jobs from one command: copies, inputs, and waiting for them.

use super::on_two_nodes;
use crate::harness::{Sandbox, assert_mentions, inside, outside};

#[test]
fn copies_have_their_numbers() {
    let output = inside(
        "export FLUX_JOB_CC=outer
         flux submit --quiet --cc=1-2,9 --watch sh -c 'echo $FLUX_JOB_CC' | sort | xargs
         flux submit --quiet --bcc=1-2 --watch sh -c 'echo {cc:02d}$FLUX_JOB_CC{}' | sort | xargs
         flux submit --cc=3-4 --watch --log=log{cc} --log-stderr=err sh -c 'echo out{cc}; echo e >&2'
         tail -qn1 log3 log4; cat err",
    );
    assert_eq!(output, "1 2 9\n01outer{} 02outer{}\nout3\nout4\ne\ne");
}

#[test]
fn ids_come_in_order_over_many_batches() {
    let output = inside(
        "flux submit --cc=1-1500 --urgency=hold --job-name=j{cc} true >ids
         flux job id <ids | sort -cnu; wc -l <ids; field $(sed -n 1100p ids) name",
    );
    assert_eq!(output, "1500\nj1100");
}

#[test]
fn waiting_gives_the_worst_exit_code_and_names_the_failures() {
    let output = inside(
        "flux submit --quiet --cc=0-3 --wait sh -c 'exit {cc}' 2>err || echo $?; wc -l <err
         id=$(flux submit --wait-event=start sleep 300); flux job eventlog $id | grep -c start; flux cancel $id
         flux submit --quiet --wait-event=exec.shell.start true
         fails flux submit --wait-event=never true",
    );
    assert_mentions(&output, &["3\n4\n1\n", "the job ended with no never event"]);
}

#[test]
fn each_input_can_have_its_own_size_and_environment() {
    let output = on_two_nodes(
        "flux bulksubmit --quiet --watch -N{0} --env=WHO={1} sh -c 'echo $WHO$FLUX_JOB_NNODES$HOME' ::: 1 2 :::+ a b |
             sed \"s|$HOME|+|\" | sort | xargs
         flux bulksubmit -N{} --wait true ::: 1 3 2 2>err | wc -l; cat err",
    );
    assert_mentions(&output, &["a1+ b2+ b2+\n2\n", "3 nodes"]);
}

#[test]
fn a_bad_input_submits_nothing() {
    let output = inside(
        "seq 600 >sizes; echo many >>sizes
         fails flux bulksubmit -t {} true <sizes
         fails flux bulksubmit echo {}{}{} ::: a ::: b
         fails flux bulksubmit echo {} </dev/null
         echo jobs: $(flux jobs -ano {id} | wc -l)",
    );
    assert_mentions(
        &output,
        &[
            "for the input many: -t",
            "write {1} to use an input again",
            "is empty",
            "jobs: 0",
        ],
    );
}

#[test]
fn lists_multiply_or_go_along() {
    let sandbox = Sandbox::new();
    sandbox.write("names", "\u{feff}x.dat\r\n\r\nd/y z.dat");
    let output = sandbox.outside(
        "show() { flux bulksubmit --dry-run \"$@\" | cut -d' ' -f3- | paste -sd,; }
         show {0}{1}{2} ::: a b ::: 1 2 :::+ x y z
         show -n{seq1} --job-name={./%} cat {} :::: names
         printf 'a b\\0c\\n\\0' | show --sep='\\0' '<{}>'
         echo ' a  b' | show --sep=none --cc=1-2 {}{cc}
         seq 50 | flux bulksubmit --dry-run --shuffle >shuffled; sort -k3n shuffled >sorted
         cmp -s shuffled sorted || uniq sorted | wc -l",
    );
    let expected =
        "a1x,a2y,b1z,b2x\n-n1 --job-name=x cat x.dat,-n2 --job-name=y z cat d/y z.dat\n<a b>,<c,>\na1,a2,b1,b2\n50";
    assert_eq!(output, expected);
}

#[test]
#[ignore = "needs python3"]
fn a_definition_is_a_python_expression() {
    let output = outside("flux bulksubmit --dry-run --define=p='2**int(x)' -n{0.p} {1} ::: 3 ::: app");
    assert_eq!(output, "bulksubmit: submit -n8 app");
}
