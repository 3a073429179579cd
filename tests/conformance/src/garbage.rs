//! Replies that make no sense.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![SINGLE, own_process => [a_garbled_reply_never_panics]]
}

static IS_GARBLING: AtomicBool = AtomicBool::new(false);
static GARBLED_LOCK_REPLIES: AtomicUsize = AtomicUsize::new(0);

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

/// The lock script's reply starts with its nonce and three more doubles. Reports follow.
const LOCK_HEADER_BYTES: usize = 32;
const ODD_NUMBERS: [f64; 7] = [0.0, 1.0, -1.0, 0.5, (1_u64 << 53) as f64, f64::MAX, f64::NAN];
/// Each way in which [`garble_lock_reply`] works, many times over.
const LEAST_GARBLED_LOCK_REPLIES: usize = 60;

/// Relays to the server, and garbles some integers and replies of the lock script. Returns its URL.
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
    let mut replies = BufReader::new(server);
    while let Some(line) = replies.by_ref().split(b'\n').next() {
        let (line, is_garbling) = (line?, IS_GARBLING.load(SeqCst));
        if let Some(length) = string_length(&line) {
            let mut string = vec![0; length + 2];
            replies.read_exact(&mut string)?;
            string.truncate(length);
            if is_garbling && is_lock_reply(&string) && random.u8(..4) == 0 {
                garble_lock_reply(&mut string, &mut random);
            }
            let header = format!("${}\r\n", string.len());
            client.write_all(&[header.as_bytes(), &string, b"\r\n"].concat())?;
        } else if is_garbling && line.starts_with(b":") && random.u8(..8) == 0 {
            client.write_all(&[NONSENSE[random.usize(..NONSENSE.len())], b"\r\n"].concat())?;
        } else {
            client.write_all(&[&line[..], b"\n"].concat())?;
        }
    }
    Ok(())
}

fn string_length(line: &[u8]) -> Option<usize> {
    str::from_utf8(line.strip_prefix(b"$")?).ok()?.trim_end().parse().ok()
}

/// The nonce is a small whole number, so the low bytes of its double are zero.
fn is_lock_reply(string: &[u8]) -> bool {
    string.len() >= LOCK_HEADER_BYTES && string.starts_with(&[0; 4])
}

/// Leaves the nonce alone where it can, since the client reads no further if that is wrong.
fn garble_lock_reply(reply: &mut Vec<u8>, random: &mut fastrand::Rng) {
    let numbers = [(); 3].map(|()| ODD_NUMBERS[random.usize(..ODD_NUMBERS.len())].to_le_bytes());
    let (at, code) = (random.usize(8..reply.len()), random.u8(..9));
    let report =
        |op: u16| [&op.to_le_bytes()[..], &[code], numbers.as_flattened(), &[0; 2]].concat();
    match GARBLED_LOCK_REPLIES.fetch_add(1, SeqCst) % 6 {
        0 => reply.truncate(at),
        1 => reply[at] = random.u8(..),
        2 => reply[8..LOCK_HEADER_BYTES].copy_from_slice(numbers.as_flattened()),
        // Operations count from 1.
        3 => reply.extend(report(1)),
        4 => reply.extend(report(0)),
        _ => reply.extend(report(u16::MAX)),
    }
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
    for (round, primitive) in Primitive::ALL.repeat(60).into_iter().enumerate() {
        let is_enough = GARBLED_LOCK_REPLIES.load(SeqCst) >= LEAST_GARBLED_LOCK_REPLIES;
        if is_enough && round >= 4 * Primitive::ALL.len() || !stray_panics().is_empty() {
            break;
        }
        // Any result will do, and so will waiting for a lock that a garbled reply left behind.
        let result = within(A_WHILE, use_everything(&locks, primitive, &round.to_string())).await;
        if let Some(Err(_)) = result {
            // After a garbled heartbeat, calls fail with no request until the next one.
            sleep(Duration::from_millis(20)).await;
        }
    }
    IS_GARBLING.store(false, SeqCst);
    assert_eq!(stray_panics(), [""; 0]);
    assert!(GARBLED_LOCK_REPLIES.load(SeqCst) >= LEAST_GARBLED_LOCK_REPLIES);
    let has_recovered = async || Ok(locks.mutex("afterwards").lock().await.is_ok());
    eventually("the client works again", has_recovered).await?;
    assert_eq!(stray_panics(), [""; 0]);
    Ok(())
}
