//! The stored bytes of format 1, which every later release must still read.
//!
//! They are spelled out here, and share nothing with the code that writes them. If a test fails,
//! the format has changed: see `CONTRIBUTING.md`.

use std::collections::BTreeMap;
use std::time::Duration;

use dlock_testkit::Server;

use super::batch::{self, Envelope};
use super::keys::{Deployment, Keyspace};
use super::test_server::{START_MS, TestServer, command};
use super::{Action, EntryId, HoldSpec, Kind, Op, Release, WRITE_WEIGHT, script};
use crate::backend::Command;

const KEY: &str = "dlock:lock:stock";
const NOW: u64 = START_MS;
const TOKEN: u64 = START_MS * 1000;
const LEASE: u64 = 30_000;
const FIRST: &[u8] = b"0123456789abcdef\x01\0\0\0\0\0\0\0";
const SECOND: &[u8] = b"0123456789abcdef\x02\0\0\0\0\0\0\0";
const THIRD: &[u8] = b"0123456789abcdef\x03\0\0\0\0\0\0\0";
/// What marks a detached hold as a ticket. Release 0.1 has the tokens reserved there.
const TICKET: u64 = 65536;
const NO_TTL: i64 = -1;
const NOBODY: &[u8] = b"........................";
const WHO: &[u8] = b"42 host label";

fn doubles(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| (*number as f64).to_le_bytes()).collect()
}

fn acquire(weight: u64, limit: u64) -> Action {
    let lease = Duration::from_millis(LEASE);
    let spec = HoldSpec { weight, limit, lease, is_fixed: false, label: Some("label".into()) };
    Action::Acquire { spec, waits: true, reserve: 1 }
}

fn play(server: &mut TestServer, kind: Kind, number: u64, action: Action) {
    let keyspace = Keyspace::new("dlock:", Deployment::Plain);
    let lock = keyspace.lock(Keyspace::LOCKS, "stock", kind);
    let op = Op { lock, entry: EntryId { client: *b"0123456789abcdef", number }, action };
    let envelope = Envelope {
        keyspace: &keyspace,
        process: "42 host ",
        nonce: 1,
        not_after_ms: server.now_ms,
        may_grant: true,
        must_write: false,
        sharded: false,
        has_no_ttl: false,
    };
    server.eval(&script::LOCK.with_source(&batch::encode(&[&op], &envelope)));
}

/// Each field with the parts of its value, and the key's time to live.
#[track_caller]
fn assert_stored(server: &mut TestServer, fields: &[(&[u8], &[&[u8]])], time_to_live: i64) {
    let shown = |bytes: &[u8]| bytes.escape_ascii().to_string();
    let hash = server.run(&command("HGETALL", &[KEY]));
    let texts: Vec<_> =
        hash.as_array().unwrap().iter().map(|it| shown(it.as_bytes().unwrap())).collect();
    let stored: BTreeMap<_, _> = texts.chunks(2).map(|it| (it[0].clone(), it[1].clone())).collect();
    assert_eq!(
        stored,
        fields.iter().map(|(field, parts)| (shown(field), shown(&parts.concat()))).collect()
    );
    assert_eq!(server.time_to_live(KEY), time_to_live);
}

#[test]
fn a_thin_mutex_its_last_write_and_the_mark() {
    let process = Server::start().unwrap();
    let server = &mut TestServer::new(&process, &[]);
    play(server, Kind::Mutex, 1, acquire(1, 1));
    let state: &[&[u8]] = &[b"1T", FIRST, &doubles(&[TOKEN, NOW]), WHO];
    assert_stored(server, &[(b"dlock", state)], LEASE as i64);
    assert_eq!(server.run(&command("GET", &["dlock:token"])).as_str(), Some("4102444800000000"));

    let write = script::fenced("return 1");
    let call = write
        .call(1, 0)
        .arg(KEY)
        .arg("write")
        .number(1)
        .number(12)
        .arg([FIRST, b"1"].concat())
        .arg("")
        .number(NOW);
    server.eval(&write.with_source(&call));
    assert_stored(server, &[(b"dlock", state), (b"wrote", &[FIRST, b"12"])], LEASE as i64);
}

#[test]
fn a_queue_of_each_kind() {
    let process = Server::start().unwrap();
    for (kind, form, weight, limit) in [
        (Kind::Mutex, b"1M", 1, 1),
        (Kind::RwLock, b"1R", WRITE_WEIGHT, WRITE_WEIGHT),
        (Kind::Semaphore, b"1S", 4, 5),
    ] {
        let server = &mut TestServer::new(&process, &["dlock:wake:0123456789abcdef"]);
        play(server, kind, 1, acquire(weight, limit));
        server.jump(100);
        (2..=3).for_each(|number| play(server, kind, number, acquire(weight, limit)));

        // A thin mutex does not store its lease, so what is left of it stands in.
        let lease = if kind == Kind::Mutex { LEASE - 100 } else { LEASE };
        let (end, asked, waits_until) = (NOW + LEASE, NOW + 100, NOW + 3600);
        let holding = doubles(&[weight, limit, lease, end, NOW, TOKEN, 1]);
        let waiting = doubles(&[weight, limit, LEASE, waits_until, asked, 0, 1]);
        let fields: [(&[u8], &[&[u8]]); 4] = [
            (b"dlock", &[form, &doubles(&[weight, 1, 2, end, end]), SECOND, THIRD]),
            (FIRST, &[b"h", &holding, NOBODY, NOBODY, WHO]),
            (SECOND, &[b"w", &waiting, NOBODY, THIRD, WHO]),
            (THIRD, &[b"w", &waiting, SECOND, NOBODY, WHO]),
        ];
        assert_stored(server, &fields, (LEASE - 100) as i64);

        server.jump(100);
        let granted = server.now_ms;
        play(server, kind, 3, Action::Leave(Release::First));
        play(server, kind, 1, Action::Leave(Release::First));
        let push = [SECOND, &doubles(&[granted * 1000, 1, waits_until])].concat();
        assert_eq!(server.take_messages(), [("dlock:wake:0123456789abcdef".into(), push)]);

        play(server, kind, 2, Action::Detach(Duration::from_millis(5000)));
        let detached =
            doubles(&[weight, limit, LEASE, granted + 5000, granted, granted * 1000, TICKET]);
        let header = doubles(&[weight, 1, 0, granted + 5000, NOW + 6000]);
        let fields: [(&[u8], &[&[u8]]); 2] = [
            (b"dlock", &[form, &header, NOBODY, NOBODY]),
            (SECOND, &[b"d", &detached, NOBODY, NOBODY, WHO]),
        ];
        assert_stored(server, &fields, NO_TTL);
    }
    assert_eq!(WRITE_WEIGHT, 1_099_511_627_776);
}

#[test]
fn a_latch() {
    let process = Server::start().unwrap();
    let server = &mut TestServer::new(&process, &[]);
    let verbs: [&[&[u8]]; 2] = [&[b"set", FIRST, b"3", b"60000"], &[b"down", b"shard a"]];
    for verb in verbs {
        let call = verb.iter().fold(script::LATCH.call(1, 0).arg(KEY), Command::arg);
        server.eval(&script::LATCH.with_source(&call.arg("PUBLISH").number(NOW)));
    }
    assert_stored(
        server,
        &[
            (b"dlock", &[b"1C", &doubles(&[2]), FIRST]),
            (b"byshard a", &[]),
            (b"until", &[(NOW + 60_000).to_string().as_bytes()]),
        ],
        NO_TTL,
    );
}
