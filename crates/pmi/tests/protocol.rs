// SPDX-License-Identifier: MPL-2.0
//! The server and the client, against transcripts and against each other.

use ferroflux_pmi::{
    Client, ClientError, Code, KeyScope, NameRequest, Names, PmiAction, PmiRequest, Response, Server, ServerConfig,
    Singleton,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const INIT: &str = "cmd=init pmi_version=1 pmi_subversion=1\n";

fn server(processes: u32, scope: KeyScope) -> Server {
    Server::new(ServerConfig {
        kvs_name: "ƒ123".into(),
        universe_size: 4,
        appnums: (0..processes).collect(),
        scope,
    })
}

fn initialized(processes: u32, scope: KeyScope) -> Server {
    let mut server = server(processes, scope);
    for process in 0..processes as usize {
        say(&mut server, process, INIT);
    }
    server
}

fn actions(server: &mut Server) -> Vec<PmiAction> {
    std::iter::from_fn(|| server.poll()).collect()
}

fn say(server: &mut Server, process: usize, text: &str) -> Vec<PmiAction> {
    server.receive(process, text.as_bytes());
    actions(server)
}

fn sent(process: usize, line: &str) -> PmiAction {
    PmiAction::Send {
        process,
        line: format!("{line}\n"),
    }
}

#[test]
fn answers_each_request() {
    let mut server = server(2, KeyScope::Whole);
    server.preset("PMI_process_mapping", "(vector,(0,2,2))");
    server.preset("huge", &"x".repeat(1024));
    let long_key = format!("cmd=put kvsname=k key={} value=v", "k".repeat(64));
    let long_value = format!("cmd=put kvsname=k key=k value={}", "v".repeat(1024));
    for (request, response) in [
        (
            "cmd=init pmi_version=2 pmi_subversion=0",
            "cmd=response_to_init rc=-1 pmi_version=1 pmi_subversion=1",
        ),
        (
            "cmd=init pmi_version=1 pmi_subversion=0",
            "cmd=response_to_init rc=-1 pmi_version=1 pmi_subversion=1",
        ),
        (
            " pmi_subversion=1\tx=y  cmd=init pmi_version=1",
            "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1",
        ),
        (
            "cmd=get_maxes",
            "cmd=maxes rc=0 kvsname_max=64 keylen_max=64 vallen_max=1024",
        ),
        ("cmd=get_appnum", "cmd=appnum rc=0 appnum=1"),
        ("cmd=get_universe_size", "cmd=universe_size rc=0 size=4"),
        ("cmd=get_my_kvsname", "cmd=my_kvsname rc=0 kvsname=ƒ123"),
        (
            "cmd=get kvsname=k key=PMI_process_mapping",
            "cmd=get_result rc=0 value=(vector,(0,2,2))",
        ),
        ("cmd=get kvsname=k key=huge", "cmd=get_result rc=4"),
        ("cmd=put kvsname=k key=a value=b key=c  d ", "cmd=put_result rc=0"),
        ("cmd=get key=a kvsname=k", "cmd=get_result rc=0 value=b key=c  d "),
        ("cmd=put value=first kvsname=k key=a", "cmd=put_result rc=0"),
        ("cmd=get key=a kvsname=k", "cmd=get_result rc=0 value=first"),
        (&long_key, "cmd=put_result rc=5"),
        (&long_value, "cmd=put_result rc=7"),
        (
            "cmd=lookup_name service=s",
            "cmd=lookup_result rc=-1 msg=service_not_found",
        ),
        ("cmd=publish_name service=s port=p", "cmd=publish_result rc=0"),
        (
            "cmd=publish_name service=s port=q",
            "cmd=publish_result rc=-1 msg=cannot_publish_service",
        ),
        ("cmd=lookup_name service=s", "cmd=lookup_result rc=0 port=p"),
        ("cmd=unpublish_name service=s", "cmd=unpublish_result rc=0"),
        (
            "cmd=unpublish_name service=s",
            "cmd=unpublish_result rc=-1 msg=service_not_found",
        ),
        ("cmd=finalize", "cmd=finalize_ack rc=0"),
        (INIT.trim(), "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1"),
    ] {
        assert_eq!(
            say(&mut server, 1, &format!("{request}\n")),
            [sent(1, response)],
            "{request}"
        );
    }
}

#[test]
fn a_barrier_holds_everyone_and_what_they_wrote_ahead() {
    let mut server = initialized(2, KeyScope::Whole);
    assert_eq!(
        say(&mut server, 0, "cmd=barrier_in\ncmd=barrier_in\ncmd=get_appnum\n"),
        []
    );
    let out = |process| sent(process, "cmd=barrier_out rc=0");
    assert_eq!(
        say(&mut server, 1, "cmd=barrier_in\ncmd=barrier_in\n"),
        [out(0), out(1), out(0), sent(0, "cmd=appnum rc=0 appnum=0"), out(1)]
    );
}

#[test]
fn a_part_exchanges_only_what_is_new() {
    let mut server = initialized(1, KeyScope::Part);
    let entry = |key: &str| (key.to_owned(), "v".to_owned());
    say(
        &mut server,
        0,
        "cmd=put kvsname=k key=mine value=v\ncmd=put kvsname=k key=local::ours value=v\n",
    );
    assert_eq!(
        say(&mut server, 0, "cmd=barrier_in\n"),
        [PmiAction::Barrier {
            entries: vec![entry("mine")]
        }]
    );
    server.finish_barrier([entry("mine"), entry("theirs")]);
    assert_eq!(actions(&mut server), [sent(0, "cmd=barrier_out rc=0")]);
    assert_eq!(
        say(&mut server, 0, "cmd=get kvsname=k key=theirs\n"),
        [sent(0, "cmd=get_result rc=0 value=v")]
    );
    assert_eq!(
        say(&mut server, 0, "cmd=barrier_in\n"),
        [PmiAction::Barrier { entries: vec![] }]
    );
}

#[test]
fn a_part_leaves_names_to_its_driver() {
    let mut server = initialized(1, KeyScope::Part);
    let request = NameRequest::Lookup { service: "s".into() };
    let asked = say(&mut server, 0, "cmd=lookup_name service=s\n");
    assert_eq!(
        asked,
        [PmiAction::Name {
            process: 0,
            request: request.clone()
        }]
    );
    let mut names = Names::default();
    names
        .apply(NameRequest::Publish {
            service: "s".into(),
            port: "p".into(),
        })
        .unwrap();
    for _twice in 0..2 {
        server.finish_name(0, names.apply(request.clone()));
    }
    assert_eq!(actions(&mut server), [sent(0, "cmd=lookup_result rc=0 port=p")]);
}

#[test]
fn spawn_is_refused_once_after_its_last_command() {
    let mut server = initialized(1, KeyScope::Whole);
    let command =
        |n| format!("mcmd=spawn\nnprocs=1\nexecname=a b\ntotspawns=2\nspawnssofar={n}\narg1=endcmd\nendcmd\n");
    assert_eq!(say(&mut server, 0, &command(1)), []);
    assert_eq!(say(&mut server, 0, &command(2)), [sent(0, "cmd=spawn_result rc=-1")]);
    assert_eq!(
        say(&mut server, 0, "cmd=finalize\n"),
        [sent(0, "cmd=finalize_ack rc=0")]
    );
}

#[test]
fn abort_takes_each_spelling() {
    for (line, exit_code, message) in [
        ("cmd=abort\n", 1, None),
        ("cmd=abort exit_code=3\n", 3, None),
        ("cmd=abort exitcode=7 error_msg=out of luck\n", 7, Some("out of luck")),
        ("cmd=abort message=no exitcode=-1\n", -1, Some("no")),
    ] {
        let expected = PmiAction::Abort {
            process: 0,
            exit_code,
            message: message.map(String::from),
        };
        assert_eq!(say(&mut initialized(1, KeyScope::Whole), 0, line), [expected]);
    }
}

#[test]
fn a_broken_line_is_reported_once() {
    let endless = "x".repeat(70_000);
    for (text, problem) in [
        ("hello\n", "no cmd= in \"hello\""),
        ("cmd=fly\n", "an unknown command in \"cmd=fly\""),
        ("cmd=get kvsname=k\n", "no key= in \"cmd=get kvsname=k\""),
        (
            "cmd=abort exitcode=x\n",
            "a bad number for exitcode in \"cmd=abort exitcode=x\"",
        ),
        ("a\0\n", "bytes that are not text in \"a\\0\""),
        (&endless, "a request of over 65536 bytes"),
    ] {
        let mut server = initialized(1, KeyScope::Whole);
        let [PmiAction::Broken { error, .. }] = &say(&mut server, 0, text)[..] else {
            panic!("{problem}")
        };
        assert_eq!(error.to_string(), problem);
        assert_eq!(say(&mut server, 0, INIT), []);
    }
    assert!(matches!(
        say(&mut server(1, KeyScope::Whole), 0, "cmd=get_maxes\n")[..],
        [PmiAction::Broken { .. }]
    ));
}

#[test]
fn reads_the_responses_of_other_launchers() {
    for (line, response) in [
        ("cmd=barrier_out", Response::Barrier(Ok(()))),
        ("cmd=appnum rc=0 appnum=-1", Response::Appnum(Ok(-1))),
        ("cmd=get_result rc=0 msg=success value=a", Response::Get(Ok("a".into()))),
        ("cmd=get_result rc=0 value=a found=TRUE", Response::Get(Ok("a".into()))),
        (
            "cmd=get_result rc=-1 msg=key_a_not_found value=unknown",
            Response::Get(Err(Code::FAIL)),
        ),
        (
            "cmd=lookup_result port=p info=ok rc=0 msg=success",
            Response::Lookup(Ok("p".into())),
        ),
        (
            "cmd=lookup_result value=unknown rc=1 msg=service_not_found",
            Response::Lookup(Err(Code::FAIL)),
        ),
        (
            "cmd=response_to_init rc=0 pmi_version=2 pmi_subversion=0",
            Response::Init(Err(Code::FAIL)),
        ),
    ] {
        assert_eq!(Response::parse(line), Ok(response), "{line}");
    }
}

#[test]
fn the_client_talks_to_the_server() {
    let mut client = Client::init(Singleton::default()).unwrap();
    assert_eq!(
        (
            client.appnum().unwrap(),
            client.universe_size().unwrap(),
            client.kvs_name()
        ),
        (0, 1, "singleton")
    );
    client.put("card", "{\"a\": 1} rc=1").unwrap();
    client.barrier().unwrap();
    assert_eq!(client.get("card").unwrap().unwrap(), "{\"a\": 1} rc=1");
    assert_eq!(client.get("absent").unwrap(), None);
    client.publish("s", "p").unwrap();
    assert_eq!(client.lookup("s").unwrap(), "p");
    client.unpublish("s").unwrap();
    assert_eq!(
        client.lookup("s").unwrap_err().to_string(),
        "PMI lookup: operation failed"
    );
    assert_eq!(Code::from(client.put("a b", "v").unwrap_err()), Code::INVALID_KEY);
    assert_eq!(
        Code::from(client.put("k", "v\ncmd=abort").unwrap_err()),
        Code::INVALID_VALUE
    );
    client.abort(1, "two\nlines").unwrap();
    assert!(matches!(client.finalize(), Err(ClientError::Closed)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(13), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_put_survives_the_wire(key in "[!-~]{1,20}", value in "(value=|key=|[ -~ƒ\t]){0,20}") {
        let request = PmiRequest::Put { kvs: "k".into(), key, value };
        prop_assert_eq!(PmiRequest::parse(&request.to_string()), Ok(request));
    }

    #[test]
    fn how_input_is_cut_makes_no_difference(
        text in "((cmd=(barrier_in|get_maxes|finalize|put kvsname=k key=a value=ƒ)|mcmd=spawn|endcmd|\\PC{0,3})\n){0,6}",
        size in 1..9usize,
    ) {
        let mut cut = initialized(1, KeyScope::Whole);
        for chunk in text.as_bytes().chunks(size) { cut.receive(0, chunk); }
        prop_assert_eq!(actions(&mut cut), say(&mut initialized(1, KeyScope::Whole), 0, &text));
    }
}
