// SPDX-License-Identifier: MPL-2.0
//! `flux bulksubmit --table`.

use crate::harness::{Sandbox, assert_mentions};

#[test]
fn cells_reach_the_job_as_they_are() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "runs.csv",
        "\u{feff}Name;Cell;Note\r\na;007;\r\nb;{{id}} {seq} $HOME;\r\n;;\r\nc;\"'1e3' \"\"x\"\"\";1,5\r\n",
    );
    let output = sandbox.inside(
        "",
        "flux bulksubmit --quiet --wait --table=runs.csv --env=CELL={cell} --output=out/{name}/log \
             sh -c 'echo \"$0|$CELL\"' {CELL}
         cat out/[abc]/log; flux jobs -ano {input} | sort | head -1",
    );
    assert_eq!(
        output,
        "007|007\n{{id}} {seq} $HOME|{{id}} {seq} $HOME\n'1e3' \"x\"|'1e3' \"x\"\nName=a Cell=007"
    );
}

#[test]
fn rows_combine_with_lists() {
    let output = Sandbox::new().outside(
        r#"show() { printf '{"n": 1}\n{"n": 2}\n' | flux bulksubmit --dry-run --table=- "$@" | cut -d' ' -f3- | paste -sd,; }
        show {n}{} ::: a b; show -n{n} {} :::+ a b"#,
    );
    assert_eq!(output, "1a,1b,2a,2b\n-n1 a,-n2 b");
}

#[test]
fn a_mistake_names_its_cause_and_submits_nothing() {
    let output = Sandbox::new().inside(
        "",
        r"printf 'name,size\na,1\nb,many\n' >t.csv; printf 'a,b\n1,2\n3\n' >short.csv
        fails flux bulksubmit --table=t.csv -n{size} true
        fails flux bulksubmit --table=t.csv echo {nmae}
        fails flux bulksubmit --table=t.csv echo {seq}
        fails flux bulksubmit --table=t.csv
        fails flux bulksubmit --table=short.csv echo {a}
        echo jobs: $(flux jobs -ano {id} | wc -l)",
    );
    let causes = [
        "for line 3 of the table: -n",
        r#"bulksubmit: the table has no column "nmae": its first line names ["name", "size"]"#,
        "write {name} or {size}",
        "needs a command",
        "short.csv: line 3 has 1 cell",
        "jobs: 0",
    ];
    assert_mentions(&output, &causes);
}
