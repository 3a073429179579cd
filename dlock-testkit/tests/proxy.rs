//! Each fault of the proxy, between a real client and a real server.

use std::time::{Duration, Instant};

use dlock_testkit::{
    Fault, Proxy, Result, Server, Then,
    redis::{self, Connection, RedisResult, Value},
    wait_until,
};

const LIMIT: Duration = Duration::from_secs(20);
const BRIEF: Duration = Duration::from_millis(200);

fn start() -> Result<(Server, Proxy, Connection)> {
    let server = Server::start()?;
    let proxy = Proxy::start(server.port())?;
    let client = connect(&proxy)?;
    Ok((server, proxy, client))
}

fn connect(proxy: &Proxy) -> RedisResult<Connection> {
    redis::Client::open(proxy.url() + "?protocol=resp3")?.get_connection_with_timeout(LIMIT)
}

fn increment_command() -> redis::Cmd {
    redis::cmd("EVAL").arg("return redis.call('INCR', KEYS[1])").arg(1).arg("counter").clone()
}

fn increment(client: &mut Connection) -> RedisResult<u32> {
    increment_command().query(client)
}

fn counter(server: &Server) -> Result<u32> {
    Ok(server.query::<Option<u32>>(&["GET", "counter"])?.unwrap_or(0))
}

fn assert_next_call_meets(then: Then, client: &mut Connection) -> Result<()> {
    client.set_read_timeout(Some(if then == Then::Silence { BRIEF } else { LIMIT }))?;
    let error = increment(client).unwrap_err();
    assert_eq!(error.is_timeout(), then == Then::Silence, "{error}");
    Ok(())
}

#[test]
fn cut_closes_only_present_connections() -> Result<()> {
    let (_server, proxy, mut client) = start()?;
    proxy.cut();
    assert_next_call_meets(Then::Close, &mut client)?;
    assert_eq!(increment(&mut connect(&proxy)?)?, 1);
    Ok(())
}

#[test]
fn refusal_lasts_until_healed() -> Result<()> {
    let (_server, proxy, mut client) = start()?;
    proxy.refuse();
    assert_next_call_meets(Then::Close, &mut client)?;
    assert!(connect(&proxy).is_err());
    proxy.heal();
    assert_eq!(increment(&mut connect(&proxy)?)?, 1);
    Ok(())
}

#[test]
fn healing_a_black_hole_closes_only_connections_that_lost_bytes() -> Result<()> {
    let (_server, proxy, mut busy) = start()?;
    let mut idle = connect(&proxy)?;
    proxy.blackhole();
    assert_next_call_meets(Then::Silence, &mut busy)?;
    let newcomer = redis::Client::open(proxy.url() + "?protocol=resp3")?;
    assert!(newcomer.get_connection_with_timeout(BRIEF).is_err_and(|error| error.is_timeout()));
    proxy.heal();
    assert_next_call_meets(Then::Close, &mut busy)?;
    assert_eq!(increment(&mut idle)?, 1);
    Ok(())
}

#[test]
fn redirect_moves_new_connections() -> Result<()> {
    let (first, proxy, _client) = start()?;
    let second = Server::start()?;
    proxy.redirect(second.port());
    increment(&mut connect(&proxy)?)?;
    assert_eq!((counter(&first)?, counter(&second)?), (0, 1));
    Ok(())
}

#[test]
fn requests_in_flight_share_the_latency() -> Result<()> {
    let (server, proxy, mut client) = start()?;
    proxy.set_latency(BRIEF);
    let started = Instant::now();
    for sent in 1..=50 {
        client.send_packed_command(&increment_command().get_packed_command())?;
        wait_until("the request to arrive", LIMIT, || Ok(counter(&server)? == sent))?;
    }
    for expected in 1..=50 {
        assert_eq!(client.recv_response()?, Value::Int(expected));
        assert!((BRIEF..BRIEF * 25).contains(&started.elapsed()));
    }
    Ok(())
}

#[test]
fn a_dropped_request_runs_only_when_delivered() -> Result<()> {
    for then in [Then::Close, Then::Silence] {
        let server = Server::builder().password("secret").start()?;
        let proxy = Proxy::start(server.port())?;
        let url = format!("redis://:secret@127.0.0.1:{}", proxy.port());
        let mut client = redis::Client::open(url)?.get_connection()?;
        let rule = proxy.on_next_script(Fault::DropRequest(then));
        assert!(!rule.fired());
        assert_next_call_meets(then, &mut client)?;
        drop(client);
        rule.wait(LIMIT)?;
        assert_eq!(counter(&server)?, 0);
        assert_eq!(rule.deliver()?, Value::Int(1));
    }
    Ok(())
}

#[test]
fn a_request_whose_reply_is_dropped_has_run() -> Result<()> {
    for then in [Then::Close, Then::Silence] {
        let (server, proxy, mut client) = start()?;
        proxy.on_next(|request| request.contains("count"), Fault::DropReply(then));
        assert_next_call_meets(then, &mut client)?;
        wait_until("the request to run", LIMIT, || Ok(counter(&server)? == 1))?;
    }
    Ok(())
}

#[test]
fn a_delayed_request_outlives_its_client() -> Result<()> {
    let (server, proxy, mut client) = start()?;
    proxy.on_next_script(Fault::DelayRequest(BRIEF));
    let started = Instant::now();
    client.send_packed_command(&increment_command().get_packed_command())?;
    drop(client);
    wait_until("the request to run", LIMIT, || Ok(counter(&server)? == 1))?;
    assert!(started.elapsed() >= BRIEF);
    Ok(())
}

#[test]
fn a_delayed_reply_keeps_its_place() -> Result<()> {
    let (_server, proxy, mut client) = start()?;
    proxy.on_next_script(Fault::DelayReply(BRIEF));
    let started = Instant::now();
    let mut both = redis::pipe();
    both.add_command(increment_command()).add_command(increment_command());
    assert_eq!(both.query::<(u32, u32)>(&mut client)?, (1, 2));
    assert!(started.elapsed() >= BRIEF);
    Ok(())
}

#[test]
fn a_repeated_request_has_one_reply_even_among_pushes() -> Result<()> {
    let (server, proxy, mut client) = start()?;
    client.subscribe_resp3(&["news", "sport"])?;
    server.query::<()>(&["PUBLISH", "news", "hello"])?;
    proxy.on_next_script(Fault::Repeat);
    assert_eq!(increment(&mut client)?, 1);
    proxy.on_next_script(Fault::Resend);
    assert_eq!(increment(&mut client)?, 4);
    proxy.repeat_scripts(true);
    assert_eq!((increment(&mut client)?, increment(&mut client)?), (5, 7));
    Ok(())
}

#[test]
fn pushes_are_dropped_while_subscribing_still_works() -> Result<()> {
    for protocol in ["resp2", "resp3"] {
        let (server, proxy, _client) = start()?;
        let url = format!("{}?protocol={protocol}", proxy.url());
        let mut connection = redis::Client::open(url)?.get_connection()?;
        let mut subscriber = connection.as_pubsub();
        proxy.drop_pushes(true);
        subscriber.subscribe("news")?;
        wait_until("a subscriber", LIMIT, || server.query(&["PUBLISH", "news", "lost"]))?;
        subscriber.ping::<Value>()?;
        proxy.drop_pushes(false);
        server.query::<()>(&["PUBLISH", "news", "kept"])?;
        assert_eq!(subscriber.get_message()?.get_payload::<String>()?, "kept");
    }
    Ok(())
}

#[test]
fn requests_and_connections_are_counted() -> Result<()> {
    let (_server, proxy, mut client) = start()?;
    proxy.reset_counts();
    increment(&mut client)?;
    redis::cmd("ping").exec(&mut client)?;
    assert_eq!((proxy.script_calls(), proxy.count("Ping"), proxy.requests().len()), (1, 1, 2));
    assert_eq!(proxy.open_connections(), 1);
    drop(client);
    wait_until("the connection to close", LIMIT, || Ok(proxy.open_connections() == 0))
}
