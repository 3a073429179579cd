//! Plain commands, key patterns, and what Lua makes of values.

use dlock_testkit::Server;
use fastrand::Rng;

use super::{Condition, Twins, command, pick};
use crate::backend::{Command, Value};

/// A word that starts with `$` is drawn at random. `$ms` and `$s` are whole days, or not positive.
const FORMS: &[&str] = &[
    "PING",
    "DBSIZE",
    "EXISTS $key $key",
    "PTTL $key",
    "GET $key",
    "SET $key $value",
    "SET $key $value NX",
    "SET $key $value xx KEEPTTL",
    "SET $key $value GET",
    "SET $key $value PX $ms",
    "SET $key $value EX $s NX",
    "SET $key $value $option $option",
    "SET $key $value PX $ms KEEPTTL",
    "SET $key $value PX $ms EX $s",
    "INCR $key",
    "DECR $key",
    "INCRBY $key $value",
    "DECRBY $key $step",
    "DEL $key $key",
    "UNLINK $key",
    "EXPIRE $key $s",
    "PEXPIRE $key $ms",
    "PEXPIREAT $key 1",
    "PERSIST $key",
    "HSET $key $field $value",
    "HSET $key $field $value $field $value",
    "HSETNX $key $field $value",
    "HINCRBY $key $field $value",
    "HDEL $key $field $field",
    "HGET $key $field",
    "HMGET $key $field $field",
    "HEXISTS $key $field",
    "HLEN $key",
    "PUBLISH $channel $value",
    "PUBSUB NUMSUB $channel $channel",
    "PUBSUB numsub $channel",
    "PUBSUB CHANNELS h*",
];
/// Drawn only for a healthy server. A full one has two reasons to refuse these.
const MALFORMED: &[&str] =
    &["GET", "HSET $key $field", "HSETNX $key $field $value $field $value", "NOTHING $key"];
const DAY_MS: i64 = 86_400_000;

fn draw(random: &mut Rng, form: &'static str) -> Vec<&'static str> {
    let word = |word| match word {
        "$key" => pick(random, &["a", "b", "c"]),
        "$field" => pick(random, &["f", "g", ""]),
        "$value" => pick(
            random,
            &["0", "1", "7", "-3", "", "x", "1.5", "+1", "01", "-0", "9223372036854775807"],
        ),
        "$step" => pick(random, &["1", "-5", "x", "9223372036854775807"]),
        "$ms" => pick(random, &["86400000", "172800000", "259200000", "0", "-1", "x"]),
        "$s" => pick(random, &["86400", "172800", "0"]),
        "$option" => pick(random, &["NX", "XX", "KEEPTTL", "PX", "SOON"]),
        "$channel" => pick(random, &["heard", "unheard"]),
        literal => literal,
    };
    form.split(' ').map(word).collect()
}

/// The real server's clock runs, and the engine's does not.
fn in_days(time_to_live: Value) -> Value {
    match time_to_live {
        Value::Int(ms @ 0..) => Value::Int((ms + DAY_MS / 2) / DAY_MS),
        other => other,
    }
}

#[test]
fn plain_commands_agree() {
    let server = Server::start().unwrap();
    let mut twins = Twins::new(&server, &["heard"]);
    let mut random = Rng::with_seed(1);
    for round in 0..100 {
        let condition =
            [Condition::Healthy, Condition::Full, Condition::Healthy, Condition::ReadOnly]
                [round % 4];
        twins.set_condition(condition);
        let is_healthy = condition == Condition::Healthy;
        let forms = [FORMS, if is_healthy { MALFORMED } else { &[] }].concat();
        for _ in 0..if is_healthy { 60 } else { 15 } {
            let form = pick(&mut random, &forms);
            let words = draw(&mut random, form);
            let replies = twins.run(&command(words[0], &words[1..]));
            let [real, ours] = if words[0] == "PTTL" { replies.map(in_days) } else { replies };
            assert_eq!(real, ours, "{words:?} when {condition:?}");
            for (key, [real, ours]) in twins.stored() {
                assert_eq!(real, ours, "{key} after {words:?}");
                let [real, ours] = twins.run(&command("PTTL", &[&key])).map(in_days);
                assert_eq!(real, ours, "the expiry of {key} after {words:?}");
            }
        }
        let [real, ours] = twins.take_messages();
        assert_eq!(real, ours);
    }
}

#[test]
fn key_patterns_agree() {
    let server = Server::start().unwrap();
    let mut twins = Twins::new(&server, &[]);
    let mut random = Rng::with_seed(1);
    let mut text = |parts: &[&str], most| -> String {
        (0..random.usize(1..=most)).map(|_| pick(&mut random, parts)).collect()
    };
    for number in 0..200 {
        let key = text(&["a", "a", "b", "c", "-", "]", "[", "^", "*", "\\"], 3);
        twins.run(&[command("SET", &[&key, ""]), command("HSET", &[&key, "", ""])][number % 2]);
    }
    let mut matches = 0;
    for number in 0..3000 {
        let parts = ["a", "b", "c", "*", "*", "?", "[", "]", "^", "-", "\\", "[a-c]", "[^a]"];
        let (pattern, kind) = (text(&parts, 5), ["hash", "string"][number % 2]);
        let [real, ours] = twins.keys(&["MATCH", &pattern, "TYPE", kind]);
        assert_eq!(real, ours, "{pattern}");
        matches += real.len();
    }
    assert!(matches > 3000, "only {matches} keys matched");
}

#[test]
fn lua_and_its_conversions_agree() {
    let server = Server::start().unwrap();
    let mut twins = Twins::new(&server, &[]);
    for source in [
        "return {1, 2.9, -2.9, 'a', true, false, {KEYS[1], {ARGV[1]}}, 2^53, nil, 'cut off'}",
        "return nil",
        "return {ok = 'FINE'}",
        "return {{ok = 1, 'a'}, {err = {}, 'b'}}",
        "return redis.status_reply('FINE')",
        "return redis.error_reply('LATE as usual')",
        "return {redis.call('SET', KEYS[1], 4102444800000).ok, redis.call('GET', KEYS[1])}",
        "redis.call('SET', KEYS[1], -1.5) return redis.call('GET', KEYS[1])",
        "return {type(redis.call('GET', 'none')), type(redis.call('DBSIZE'))}",
        "return redis.pcall('HGET', KEYS[1], 'f')",
        "return type(redis.pcall('HGET', KEYS[1], 'f').err)",
        "redis.call('HGET', KEYS[1], 'f') return 1",
        "return redis.call('SET', KEYS[1], {})",
        "return redis.call()",
        "return struct.pack('<dHBc2c0', 0.1, 65537, 257, 'abc', 'rest')",
        "return {struct.unpack('<HBc2', 'abcdefg', 2)}",
        "return struct.unpack('<d', 'short')",
        "return struct.pack('<c3', 'ab')",
        "return string.format('%d', 4102444800000000)",
        "return unknown",
        "global = 1",
        "return io.open('file')",
        "error('NEWER_FORMAT', 0)",
        "not Lua",
    ] {
        let [real, ours] = twins.run(&command("EVAL", &[source, "1", "key", "argument"]));
        assert_eq!(real, ours, "{source}");
    }
    let sha = sha1_smol::Sha1::from("return nil").hexdigest();
    for (sha, keys) in
        [(&sha, "0"), (&sha, "2"), (&sha.to_uppercase(), "0"), (&"0".repeat(40), "0")]
    {
        let [real, ours] = twins.run(&Command::new("EVALSHA").arg(sha).arg(keys));
        assert_eq!(real, ours, "{sha} with {keys} keys");
    }
}
