//! Replies that make no sense.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![SINGLE, own_process => [a_garbled_reply_never_panics]]
}

static IS_GARBLING: AtomicBool = AtomicBool::new(false);

const NONSENSE: [&[u8]; 12] = [
    b":-1",
    b":0",
    b":3",
    b":9223372036854775807",
    b"_",
    b"*0",
    b"*1\r\n*0",
    b"%0",
    b",1.5",
    b"$1\r\n\xff",
    b"-MOVED 99999 :",
    b"?",
];

/// Relays to the server, and replaces some of the integers in its replies. Returns its URL.
fn start_garbler(server_port: u16) -> Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let url = format!("redis://{}", listener.local_addr()?);
    thread::spawn(move || {
        for (seed, client) in (0..).zip(listener.incoming().flatten()) {
            thread::spawn(move || relay(client, server_port, fastrand::Rng::with_seed(seed)));
        }
    });
    Ok(url)
}

fn relay(mut client: TcpStream, server_port: u16, mut random: fastrand::Rng) -> io::Result<()> {
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port))?;
    client.set_nodelay(true)?;
    let (mut requests, mut to_server) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || {
        let _ = io::copy(&mut requests, &mut to_server);
        to_server.shutdown(Shutdown::Both)
    });
    for line in BufReader::new(server).split(b'\n') {
        let line = line?;
        if line.starts_with(b":") && IS_GARBLING.load(SeqCst) && random.u8(..8) == 0 {
            client.write_all(&[NONSENSE[random.usize(..NONSENSE.len())], b"\r\n"].concat())?;
        } else {
            client.write_all(&[&line[..], b"\n"].concat())?;
        }
    }
    Ok(())
}

async fn use_everything(locks: &Client, primitive: Primitive, name: &str) -> Result<()> {
    let subject = primitive.on(locks, name);
    let hold = subject.acquire().await?;
    let waiter = subject.exclusive();
    let holding = async {
        let _ = (subject.status().await, hold.renew().await);
        let _ = hold.fenced(dlock::Write::command("DBSIZE")).await;
        let _ = locks.latch(format!("{name} latch")).try_set_count(2).await;
        hold.release().await
    };
    let (_, guard) = futures::join!(holding, waiter);
    Ok(locks.resume(guard?.detach().await?).await?.release().await?)
}

async fn a_garbled_reply_never_panics(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let locks = cx.builder_for(start_garbler(cx.server().port())?).connect().await?;
    IS_GARBLING.store(true, SeqCst);
    for (round, primitive) in Primitive::ALL.repeat(4).into_iter().enumerate() {
        // Any result will do, and so will waiting for a lock that a garbled reply left behind.
        within(A_WHILE, use_everything(&locks, primitive, &round.to_string())).await;
    }
    IS_GARBLING.store(false, SeqCst);
    let has_recovered = async || Ok(locks.mutex("afterwards").lock().await.is_ok());
    eventually("the client works again", has_recovered).await?;
    assert_eq!(stray_panics(), [""; 0]);
    Ok(())
}
