//! A real server whose clock, for scripts, is the test's.
//!
//! Times are set in the year 2100, so the real clock expires nothing and a slow machine changes
//! nothing.

use dlock_testkit::{Server, redis};

use crate::backend::{Command, Value};

pub(super) const START_MS: u64 = 4_102_444_800_000;

/// Goes before a script. It takes the time off the end of `ARGV`, and hides the real `redis`.
const CLOCK: &str = include_str!("test_clock.lua");
const END_OF_MESSAGES: &str = "end";

pub(super) struct TestServer {
    connection: redis::Connection,
    listener: redis::Connection,
    pub(super) now_ms: u64,
}

pub(super) fn words_of(command: &Command) -> Vec<&[u8]> {
    [command.name().as_bytes()].into_iter().chain(command.arguments()).collect()
}

pub(super) fn command(name: &'static str, arguments: &[&str]) -> Command {
    arguments.iter().fold(Command::new(name), Command::arg)
}

impl TestServer {
    /// Empties the server, and listens on these channels.
    pub(super) fn new(server: &Server, channels: &[&str]) -> Self {
        let mut listener = server.connection().unwrap();
        for channel in channels.iter().chain([&END_OF_MESSAGES]) {
            redis::cmd("SUBSCRIBE").arg(channel).exec(&mut listener).unwrap();
        }
        let mut connection = server.connection().unwrap();
        redis::cmd("FLUSHALL").exec(&mut connection).unwrap();
        Self { connection, listener, now_ms: START_MS }
    }

    /// Runs a command as it is, on the real clock.
    pub(super) fn run(&mut self, command: &Command) -> Value {
        let mut packed = redis::Cmd::new();
        packed.arg(words_of(command));
        self.connection.send_packed_command(&packed.get_packed_command()).unwrap();
        to_value(self.connection.recv_response().unwrap())
    }

    /// Runs an `EVAL` on the test's clock.
    pub(super) fn eval(&mut self, eval: &Command) -> Value {
        let mut arguments = eval.arguments();
        let source = [CLOCK.as_bytes(), arguments.next().unwrap()].concat();
        let eval = arguments.fold(Command::new("EVAL").arg(source), Command::arg);
        self.run(&eval.number(self.now_ms))
    }

    /// `PTTL` on the test's clock.
    pub(super) fn time_to_live(&mut self, key: &str) -> i64 {
        let read = command("EVAL", &["return redis.call('PTTL', KEYS[1])", "1", key]);
        self.eval(&read).as_int().unwrap()
    }

    /// Moves the clock on, and deletes the keys that have expired by then.
    pub(super) fn jump(&mut self, ms: u64) {
        for key in self.run(&command("KEYS", &["*"])).as_array().unwrap() {
            let key = key.as_str().unwrap();
            if (0..ms as i64).contains(&self.time_to_live(key)) {
                assert_eq!(self.run(&command("DEL", &[key])), Value::Int(1));
            }
        }
        self.now_ms += ms;
    }

    /// Each channel and payload that has been published since the last call.
    pub(super) fn take_messages(&mut self) -> Vec<(String, Vec<u8>)> {
        self.run(&command("PUBLISH", &[END_OF_MESSAGES, ""]));
        let next = || {
            let message = to_value(self.listener.recv_response().unwrap());
            let [_, channel, payload] = message.as_array().unwrap() else { panic!("{message:?}") };
            let channel = channel.as_str().filter(|channel| *channel != END_OF_MESSAGES)?;
            Some((channel.into(), payload.as_bytes().unwrap().into()))
        };
        std::iter::from_fn(next).collect()
    }
}

fn to_value(value: redis::Value) -> Value {
    match value {
        redis::Value::Nil => Value::Nil,
        redis::Value::Int(number) => Value::Int(number),
        redis::Value::BulkString(bytes) => Value::Bytes(bytes),
        redis::Value::Okay => Value::Bytes("OK".into()),
        redis::Value::SimpleString(text) => Value::Bytes(text.into()),
        redis::Value::Array(items) => Value::Array(items.into_iter().map(to_value).collect()),
        redis::Value::ServerError(error) => {
            Value::Error(format!("{} {}", error.code(), error.details().unwrap_or_default()))
        }
        other => panic!("RESP2 has no {other:?}"),
    }
}
