//! Plays the same commands on a real server and on `dlock-memory`'s engine, and compares replies,
//! messages and stored bytes.

mod commands;
mod scripts;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use dlock_memory::engine::{Engine, Eviction};
use dlock_testkit::Server;

use super::test_server::{TestServer, command, words_of};
use crate::backend::{Command, Value};

/// A key's fields, or its string under the empty field.
type Fields = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Condition {
    Healthy,
    Full,
    ReadOnly,
}

struct Twins {
    real: TestServer,
    engine: Engine,
    /// A primary that never answers, so that its replica keeps its data.
    silent_primary: TcpListener,
}

impl Twins {
    fn new(server: &Server, channels: &[&str]) -> Self {
        let mut engine = Engine::default();
        for &name in channels {
            engine.subscribe(1, &dlock_memory::Channel { name: name.into(), sharded: false });
        }
        let silent_primary = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let mut twins = Self { real: TestServer::new(server, channels), engine, silent_primary };
        // An engine with no data is never full.
        twins.run(&command("SET", &["ballast", "1"]));
        twins
    }

    fn on_engine(&mut self, command: &Command) -> Value {
        let now = Duration::from_millis(self.real.now_ms);
        from_engine(self.engine.run(now, &words_of(command)))
    }

    /// The real server's reply, and the engine's.
    fn run(&mut self, command: &Command) -> [Value; 2] {
        [self.real.run(command), self.on_engine(command)].map(without_wording)
    }

    /// The same for an `EVAL`, which both run on the test's clock.
    fn eval(&mut self, eval: &Command) -> [Value; 2] {
        [self.real.eval(eval), self.on_engine(eval)].map(without_wording)
    }

    fn set_condition(&mut self, condition: Condition) {
        let (is_full, is_read_only) =
            (condition == Condition::Full, condition == Condition::ReadOnly);
        let port = self.silent_primary.local_addr().unwrap().port().to_string();
        for setting in [
            command("CONFIG", &["SET", "maxmemory", if is_full { "1" } else { "0" }]),
            command("REPLICAOF", &if is_read_only { ["127.0.0.1", &port] } else { ["NO", "ONE"] }),
        ] {
            let reply = self.real.run(&setting);
            assert!(reply.as_str().is_some_and(|it| it.starts_with("OK")), "{reply:?}");
        }
        self.engine.limit_memory(is_full.then_some((0, Eviction::Never)));
        self.engine.set_read_only(is_read_only);
    }

    fn take_messages(&mut self) -> [Vec<(String, Vec<u8>)>; 2] {
        let ours = self.engine.take_messages().into_iter().map(|it| (it.channel, it.payload));
        [self.real.take_messages(), ours.collect()]
    }

    fn keys(&mut self, options: &[&str]) -> [Vec<Vec<u8>>; 2] {
        let scan = command("SCAN", &[&["0", "COUNT", "100000"], options].concat());
        self.run(&scan).map(|page| {
            let [cursor, keys] = page.as_array().unwrap() else { panic!("{page:?}") };
            assert_eq!(cursor.as_int(), Some(0));
            let mut keys = strings(keys);
            keys.sort();
            keys
        })
    }

    /// The keys, which must be the same on both, with what each side has in them.
    fn stored(&mut self) -> Vec<(String, [Fields; 2])> {
        let [keys, ours] = self.keys(&[]).map(|keys| keys.into_iter().flat_map(String::from_utf8));
        let keys: Vec<_> = keys.collect();
        assert_eq!(keys, ours.collect::<Vec<_>>());
        let read = |key: String| {
            let fields = match self.run(&command("HGETALL", &[&key])) {
                [Value::Error(_), Value::Error(_)] => (self.run(&command("GET", &[&key])))
                    .map(|string| [(Vec::new(), string.as_bytes().unwrap().into())].into()),
                hashes => hashes.map(|hash| {
                    strings(&hash).chunks(2).map(|it| (it[0].clone(), it[1].clone())).collect()
                }),
            };
            (key, fields)
        };
        keys.into_iter().map(read).collect()
    }
}

fn strings(list: &Value) -> Vec<Vec<u8>> {
    list.as_array().unwrap().iter().map(|item| item.as_bytes().unwrap().into()).collect()
}

/// The engine is built on the core as a library, whose types are not those of its tests.
fn from_engine(value: dlock_memory::Value) -> Value {
    match value {
        dlock_memory::Value::Nil => Value::Nil,
        dlock_memory::Value::Int(number) => Value::Int(number),
        dlock_memory::Value::Bytes(bytes) => Value::Bytes(bytes),
        dlock_memory::Value::Array(items) => {
            Value::Array(items.into_iter().map(from_engine).collect())
        }
        dlock_memory::Value::Error(text) => Value::Error(text),
        other => panic!("the engine never returns {other:?}"),
    }
}

/// Each release of Redis words its errors differently, so only their codes are compared.
fn code_of(error: &str) -> &'static str {
    let codes = ["WRONGTYPE", "OOM", "READONLY", "NOSCRIPT", "LATE", "NEWER_FORMAT"];
    codes.into_iter().find(|code| error.contains(code)).unwrap_or("ERR")
}

fn without_wording(reply: Value) -> Value {
    match reply {
        Value::Error(text) => Value::Error(code_of(&text).into()),
        Value::Array(items) => Value::Array(items.into_iter().map(without_wording).collect()),
        other => other,
    }
}

fn pick<T: Clone>(random: &mut fastrand::Rng, options: &[T]) -> T {
    options[random.usize(..options.len())].clone()
}
