// SPDX-License-Identifier: MPL-2.0
//! A user's text is shown and passed on as it is: it steers no terminal, and no template or shell expands it.

use ferroflux_format::text;

use crate::harness::{assert_mentions, inside};

#[test]
fn no_command_prints_a_control_character_of_a_user() {
    let script = r#"
        text=$(printf 'a\033[2J\r\302\233\342\200\256z')
        mkdir "$text"
        ended=$(flux submit --urgency=hold --job-name="$text" --cwd="$PWD/$text" true)
        flux job memo $ended note="$text" "$text=1"
        flux job raise --type="$(printf 't\302\233')" --severity=3 -m "$text" $ended || true
        flux cancel -m "$text" $ended; event $ended clean
        flux queue stop -m "$text" >/dev/null; flux queue disable -m "$text" >/dev/null; flux queue enable >/dev/null
        waiting=$(flux submit --job-name="$text" true)
        flux resource drain 0 "$text"; flux logger "$text"; flux kvs put "d.$text=$text"
        exec 2>&1
        for format in default long endreason '{cwd} {user} {exception.type} {exception.note!r}'; do flux jobs -ao "$format"; done
        flux jobs -a --json; flux pstree -a; flux pgrep -a -o '{name}' .; flux top --once
        flux job eventlog $ended; flux job eventlog --format=json $ended
        flux job status -v --json $ended || true; flux job attach $ended || true; flux watch $ended || true
        flux job explain $waiting; flux job explain --json $waiting
        flux queue status; flux queue list; flux resource drain; flux resource status -o long; flux resource eventlog
        flux dmesg; flux kvs ls d; flux kvs dir d; flux kvs get --treeobj d; flux dump -v dump.tar"#;
    let shown = inside(script);
    assert_eq!(shown.lines().find(|line| line.contains(text::is_unsafe)), None);
    assert_mentions(
        &shown,
        &["a\\x1b[2J\\r\\u{9b}\\u{202e}z", "a\\u001b[2J\\r\\u009b\\u202ez"],
    );
}

#[test]
fn text_that_fills_a_field_is_not_expanded_again() {
    let script = r#"
        text='{{{id}}} {seq} $HOME $(echo no)'
        flux bulksubmit --quiet --wait --env='A={0}' --output='{0}' sh -c 'echo "$A"; echo "$1"' - '{0}' ::: "$text"
        cat "$text"
        B=$text flux run --env='A=$B' --job-name="$text" sh -c 'echo "$A"; echo "$1"' - '{{name}}'"#;
    assert_eq!(inside(script), ["{{{id}}} {seq} $HOME $(echo no)"; 4].join("\n"));
}

#[test]
fn an_address_cannot_hold_a_command() {
    for uri in ["ssh://a;b/p", "ssh://$(x)/p", "ssh://me@-oX/p", "local:///a\x1b[2J"] {
        assert!(uri.parse::<ferroflux_client::Uri>().is_err(), "{uri}");
    }
}
