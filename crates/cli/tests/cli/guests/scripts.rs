// SPDX-License-Identifier: MPL-2.0
//! The directories of prolog, epilog and housekeeping scripts, with the configuration that is shipped in `etc/`.

use super::on_site;
use crate::harness::assert_mentions;

/// Installs the shipped files with all hooks on. `script PATH TEXT` writes a script below `/etc/flux/system`.
const INSTALL: &str = r#"
    cp -r shipped/flux /etc && chmod -R go-w /etc/flux
    sed -i "s|/usr/bin/flux|$site/bin/flux|; s|/usr/libexec/flux|$site/bin|; s|\"flux\"|\"owner\"|" /etc/flux/*/conf.d/*.toml
    sed '/^#\[job-manager/,$s/^#//' /etc/flux/system/conf.d/system.toml >instance.toml
    echo "sign.munge.socket-path = '$site/munge/socket'" >/etc/flux/security/conf.d/socket.toml
    script() { install -D <(printf '#!/bin/sh\n%s\n' "$2") /etc/flux/system/$1; }
"#;

#[test]
#[ignore = "needs root and MUNGE"]
fn each_hook_runs_all_its_scripts_and_names_what_it_leaves_out() {
    let script = r#"
        for name in prolog.d/{10-check.sh,20-mount,20-mount~,30-old.disabled} housekeeping.d/clean.py; do
            script $name "echo $name \$(id -un) \$FLUX_JOB_USERID >>$site/ran"
        done
        echo Notes >/etc/flux/system/prolog.d/README
        start; as bob flux run true
        eventually 'grep housekeeping ran'; cat ran
        flux dmesg | grep -o 'skipped [^:]*' | xargs -n2 | cut -d/ -f5- | xargs; flux resource drain -n"#;
    let ran = "prolog.d/10-check.sh root 64103\nprolog.d/20-mount root 64103\nhousekeeping.d/clean.py root 64103";
    let skipped = "prolog.d/20-mount~ prolog.d/30-old.disabled prolog.d/README epilog.d";
    assert_eq!(on_site(&format!("{INSTALL}{script}")), format!("{ran}\n{skipped}"));
}

#[test]
#[ignore = "needs root and MUNGE"]
fn no_script_runs_if_one_is_untrusted_or_not_executable() {
    let script = r#"
        script prolog.d/a "touch $site/ran"; script prolog.d/b true; cd /etc/flux/system/prolog.d
        refused() { fails as owner flux-imp run prolog; [[ ! -e $site/ran ]]; }
        chmod g+w b; refused; chmod g-w b
        chown alice b; refused; chown root b
        chmod o+w .; refused; chmod o-w .
        chmod -x b; refused; rm b
        install /bin/true $site/home/alice/mine; ln -s $site/home/alice/mine b; refused; rm b
        as owner flux-imp run prolog 2>/dev/null; ls $site/ran"#;
    let causes = [
        "prolog.d/b can be written by others",
        "prolog.d/b does not belong to root",
        "prolog.d can be written by others",
        "prolog.d/b is not executable",
        "home/alice does not belong to root",
        "/ran",
    ];
    assert_mentions(&on_site(&format!("{INSTALL}{script}")), &causes);
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_failure_quotes_the_script_but_not_to_other_guests() {
    let script = r#"
        script prolog.d/a 'printf "a warning with no newline" >&2'; script prolog.d/c "touch $site/ran"
        start
        for text in 'echo no /scratch/secret >&2; exit 3' 'exit 4'; do
            script prolog.d/b "$text"
            id=$(as alice flux submit true); event $id free; flux cancel $id; event $id clean
            for user in owner bob; do as $user flux resource drain -no '{reason}' | sed 's/job [^ ]*/job ID/'; done
            flux resource undrain 0
        done
        as bob flux resource eventlog | grep -c 'a prolog failed'; [[ ! -e ran ]]"#;
    let failed = |code, quote| {
        format!(
            "prolog of job ID exited with exit code {code} in /etc/flux/system/prolog.d/b{quote}\na prolog failed\n"
        )
    };
    assert_eq!(
        on_site(&format!("{INSTALL}{script}")),
        failed(3, ": no /scratch/secret") + &failed(4, "") + "2"
    );
}
