//! What the server answers by itself.

use dlock_memory::{Server, Value};

fn field(server: &Server, command: &[&str], name: &str) -> Option<String> {
    let info = server.run(command);
    let mut fields = info.as_str()?.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(found, _)| *found == name).map(|(_, value)| value.into())
}

#[test]
fn info_gives_the_sections_that_are_asked_for() {
    let server = Server::new();
    for command in [&["INFO"][..], &["info", "REPLICATION"], &["INFO", "all"]] {
        assert_eq!(field(&server, command, "role").as_deref(), Some("master"));
        assert_eq!(field(&server, command, "master_replid2"), Some("0".repeat(40)));
    }
    assert_eq!(field(&server, &["INFO", "replication"], "run_id"), None);
    assert_eq!(server.run(&["INFO", "nothing"]), Value::Bytes(Vec::new()));
    assert_eq!(server.run(&["WAIT", "1", "0"]), Value::Int(0));
}

#[test]
fn an_outage_keeps_the_keys_and_is_no_restart() {
    let server = Server::new();
    let run_id = || field(&server, &["INFO", "server"], "run_id").unwrap();
    let first = run_id();
    server.run(&["SET", "a", "1"]);
    server.stop();
    server.start();
    assert!(run_id() == first && run_id().len() == 40);
    assert_eq!(server.run(&["GET", "a"]), Value::Bytes("1".into()));
}
