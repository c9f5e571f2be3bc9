// SPDX-License-Identifier: MPL-2.0
//! Files and scripts that were written for flux-core work, as docs/reference/peer-settings.md says.

use ferroflux_format::peer_settings::{SETTINGS, SettingKind, Treatment};

use super::names;
use crate::harness::{Sandbox, assert_mentions, inside, outside};

const PAGE: &str = include_str!("../../../../../docs/reference/peer-settings.md");

/// The rows of the page's table of settings.
fn page_rows() -> impl Iterator<Item = &'static str> {
    PAGE.lines().filter(|line| {
        ["| key |", "| attribute |", "| shell option |"]
            .iter()
            .any(|kind| line.starts_with(kind))
    })
}

#[test]
fn the_page_has_the_rows_of_the_table() {
    let mut expected = Vec::new();
    // That a table may be empty goes without saying.
    for setting in SETTINGS.iter().filter(|setting| setting.values != ["{}"]) {
        let kind = match setting.kind {
            SettingKind::ConfigKey => "key",
            SettingKind::Attribute => "attribute",
            SettingKind::ShellOption => "shell option",
        };
        let treatment = match setting.treatment {
            Treatment::Silent => "taken",
            Treatment::Warn => "taken, with a warning",
            Treatment::Refuse => "refused",
        };
        let values: Vec<_> = setting.values.iter().map(|value| format!("`{value}`")).collect();
        let row = format!(
            "| {kind} | `{}` | {} | {treatment} | {} |",
            setting.name,
            values.join(", "),
            setting.reason
        );
        expected.push(row.replace("|  |", "| |"));
    }
    let found: Vec<_> = page_rows().filter(|row| !row.contains("| done |")).collect();
    assert!(
        found == expected,
        "the page should have these rows:\n{}",
        expected.join("\n")
    );
}

#[test]
fn each_name_that_is_done_is_known() {
    let mut script = String::new();
    for row in page_rows().filter(|row| row.contains("| done |")) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        // No setting takes this value, so each is refused. What matters is whether for its name.
        for name in names(cells[2]) {
            script += &match cells[1] {
                "key" => format!("echo '{name} = [[1]]' | fails flux config load\n"),
                "attribute" => format!("fails flux start -S{name}=0 -Slog-level=none true\n"),
                _ => format!("fails flux run -o '{name}=[[1]]' true\n"),
            };
        }
    }
    let refusals = inside(&script);
    assert!(refusals.lines().count() > 100, "{refusals}");
    for line in refusals.lines() {
        assert!(
            !["unknown field", "is not supported", "no attribute named"]
                .iter()
                .any(|words| line.contains(words)),
            "{line}"
        );
    }
}

#[test]
fn an_operators_configuration_and_command_line_start_an_instance() {
    let sandbox = Sandbox::new();
    let config = "[archive]\ndbpath = '/nowhere/archive.sqlite'\n[kvs]\ngc-threshold = 5\n[systemd]\nenable = false\n\
        [tbon]\nzmqdebug = 0\n[policy.limits]\nduration = '3h'\n";
    sandbox.write("broker.toml", config);
    let output = sandbox.outside(
        "mkdir cron.d; options=\"-Scron.directory=$PWD/cron.d -Stbon.fanout=256 -Stbon.zmqdebug=1\"
        flux start -s2 -o --config broker.toml $options flux exec -r1 flux getattr tbon.zmqdebug 2>warnings
        cut -d: -f3- warnings | cut -d' ' -f2-3
        flux start -o,-S,log-level=6,--config,broker.toml flux config get kvs.gc-threshold 2>/dev/null",
    );
    assert_eq!(output, "1\nattribute tbon.zmqdebug\nconfiguration: archive.dbpath\n5");
}

#[test]
fn what_would_change_a_result_is_refused_with_the_reason() {
    let output = outside(
        "mkdir cron.d; echo '0 3 * * * backup' >cron.d/nightly
        fails flux start -Scron.directory=cron.d -Sbroker.rc1_path=mine -Sno.such=1 true
        fails flux start flux run -o userrc=site.lua true
        fails flux start flux run -o mpibnd=off true",
    );
    let causes = [
        "cron.d/nightly would never run",
        "no rc scripts",
        "\"no.such\"",
        "no Lua",
        "unknown field `mpibnd`",
    ];
    assert_mentions(&output, &causes);
}

#[test]
fn the_options_of_site_plug_ins_warn_once_and_only_if_they_ask_for_something() {
    let output = inside(
        "flux run -o mpibind=off -o spindle.level=off -o fastload=0 echo quiet 2>&1
        flux submit --quiet --wait --cc=1-3 -o mpibind=verbose:1 true 2>&1 | cut -d: -f3",
    );
    assert_eq!(output, "quiet\n shell option mpibind has no effect");
}

#[test]
fn all_bad_keys_of_a_file_are_reported_at_once_and_nothing_else() {
    let sandbox = Sandbox::new();
    let config = "[acess]\n[archive]\nperod = '1m'\n[exec]\nimpp = '/x'\nkill-timeout = 'soon'\nsdexec-properties.MemoryMax = '9G'\n\
        [job-manager.prolog]\ncomand = ['true']\n[policy.limits]\nduraton = '1h'\n[queues.a]\nhost = 'n0'\n\
        [[resource.config]]\nhots = 'n0'\ncore = '0'\n[tbon]\ntorpid_min = 'never'\n";
    sandbox.write("bad.toml", config);
    let output = sandbox.outside("fails flux start -c bad.toml true | sed 's/.*configuration: //; s/[: ].*//' | sort");
    let expected = "[acess] archive.perod exec.impp exec.kill-timeout exec.sdexec-properties job-manager.prolog.comand \
        policy.limits.duraton queues.a.host resource.config[0].core resource.config[0].hots tbon.torpid_min";
    let mut found: Vec<_> = output.lines().collect();
    found.sort_unstable();
    assert_eq!(found.join(" "), expected);
}

#[test]
fn the_keys_for_a_store_and_hooks_of_flux_core_are_sorted() {
    let output = inside(
        r#"hook() { printf '[job-manager.epilog]\ncommand = ["true"]\nexit-on-first-error = %s\n' $1; }
        { hook true; printf '[content-sqlite]\nsynchronous = "OFF"\n[job-list]\nmax_comparisons = 9\n'; } | flux config load
        flux run echo ran; hook false | fails flux config load"#,
    );
    assert_mentions(&output, &["ran", "epilog.exit-on-first-error is not supported"]);
}
