//! One server's life, from start to certain end.

use std::{env, io, net::TcpListener, path::Path, process::Command, time::Duration};

use dlock_testkit::{
    Binary, Deployment, Error, Proxy, Result, Rule, Server, Worker, redis, wait_until,
};

const LIMIT: Duration = Duration::from_secs(20);

fn port_is_free(port: u16) -> Result<bool> {
    Ok(TcpListener::bind(("127.0.0.1", port)).is_ok())
}

#[test]
fn handles_can_be_shared_between_threads() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Server, Proxy, Rule, Deployment, Worker, Error)>();
}

#[test]
fn urls_carry_any_password() -> Result<()> {
    let builder = Server::builder().password("p@ss \"wörd\"/#'\\");
    for server in [builder.start()?, builder.unix_socket().start()?] {
        let mut client = redis::Client::open(server.url())?.get_connection()?;
        redis::cmd("SET").arg("key").arg(1).exec(&mut client)?;
        assert_eq!(server.keys("*")?, ["key"]);
        assert!(server.cpu_seconds()? > 0.0);
    }
    Ok(())
}

#[test]
fn only_a_persistent_server_keeps_data_across_a_restart() -> Result<()> {
    for (builder, kept) in [(Server::builder(), 0), (Server::builder().persistent(), 1)] {
        let server = builder.start()?;
        let client = redis::Client::open(server.url())?;
        server.query::<()>(&["SET", "key", "1"])?;
        server.kill()?;
        assert!(!server.is_running() && server.pause().is_err());
        server.restart()?;
        assert_eq!(redis::cmd("DBSIZE").query::<u32>(&mut client.get_connection()?)?, kept);
    }
    Ok(())
}

#[test]
fn a_paused_server_answers_once_resumed() -> Result<()> {
    let server = Server::start()?;
    let mut connection = server.connection()?;
    connection.set_read_timeout(Some(Duration::from_millis(100)))?;
    server.pause()?;
    server.pause()?;
    assert!(redis::cmd("PING").exec(&mut connection).unwrap_err().is_timeout());
    server.resume()?;
    assert_eq!(server.query::<String>(&["PING"])?, "PONG");
    Ok(())
}

#[test]
fn failures_to_start_name_their_cause() {
    let error = Server::builder().config("no-such-setting", 1).start().unwrap_err();
    assert!(error.to_string().contains("no-such-setting"), "{error}");
    let error = Binary::at("/no/such/server").unwrap_err();
    assert!(error.to_string().contains("/no/such/server"), "{error}");
}

#[test]
fn a_dropped_server_leaves_nothing() -> Result<()> {
    let server = Server::start()?;
    let (port, socket) = (server.port(), server.socket_path());
    server.pause()?;
    drop(server);
    assert!(port_is_free(port)? && !socket.exists());
    Ok(())
}

/// Runs itself again as the parent that is to be killed.
#[test]
fn a_paused_server_dies_with_its_parent() -> Result<()> {
    const AS_PARENT: &str = "DLOCK_TESTKIT_AS_PARENT";
    if env::var_os(AS_PARENT).is_some() {
        let server = Server::start()?;
        server.pause()?;
        println!("\nstarted {} {}", server.port(), server.socket_path().display());
        io::stdin().read_line(&mut String::new())?;
        return Ok(());
    }
    let parent = Worker::spawn(
        Command::new(env::current_exe()?)
            .args(["--exact", "a_paused_server_dies_with_its_parent", "--nocapture"])
            .env(AS_PARENT, "1"),
    )?;
    let report = loop {
        if let Some(report) = parent.read_line(LIMIT)?.strip_prefix("started ") {
            break report.to_owned();
        }
    };
    let (port, socket) = report.split_once(' ').unwrap();
    let port = port.parse().unwrap();
    assert!(!port_is_free(port)?);
    parent.kill()?;
    wait_until("the server to die", LIMIT, || port_is_free(port))?;
    assert!(!Path::new(socket).exists());
    Ok(())
}

#[test]
fn a_paused_worker_is_silent_until_resumed() -> Result<()> {
    let worker = Worker::spawn(&mut Command::new("cat"))?;
    worker.pause()?;
    worker.write_line("hello")?;
    assert!(matches!(worker.read_line(Duration::from_millis(100)), Err(Error::TimedOut { .. })));
    worker.resume()?;
    assert_eq!(worker.read_line(LIMIT)?, "hello");
    worker.close_input();
    assert!(worker.wait(LIMIT)?.success());
    Ok(())
}
