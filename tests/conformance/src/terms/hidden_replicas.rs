//! Hosted servers whose `INFO` says little about their replicas.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use super::{TRUST, wait_until_confirmed};
use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    tests![&[Topology::Replicated], slow => [
        a_server_that_hides_its_replicas_is_refused_unless_they_are_counted,
        a_replica_that_is_counted_and_not_listed_still_has_to_confirm,
    ]]
}

/// Returns a URL at which the server's `INFO` has no such fields.
fn hide(fields: &'static [&str], server: &Server) -> Result<String> {
    let (listener, port) = (TcpListener::bind("127.0.0.1:0")?, server.port());
    let url = format!("redis://{}", listener.local_addr()?);
    thread::spawn(move || -> io::Result<()> {
        loop {
            let (client, server) = (listener.accept()?.0, TcpStream::connect(("127.0.0.1", port))?);
            let (requests, replies) = (client.try_clone()?, server.try_clone()?);
            thread::spawn(move || relay(requests, server, &[]));
            thread::spawn(move || relay(replies, client, fields));
        }
    });
    Ok(url)
}

/// Renames the fields in place. On loopback, a reply of a few kilobytes comes in one read.
fn relay(mut from: TcpStream, mut to: TcpStream, fields: &[&str]) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = vec![0; 1 << 20];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        for at in 0..length {
            if fields.iter().any(|field| buffer[at..length].starts_with(field.as_bytes())) {
                buffer[at] = b'x';
            }
        }
        to.write_all(&buffer[..length])?;
    }
    to.shutdown(Shutdown::Both)
}

async fn a_server_that_hides_its_replicas_is_refused_unless_they_are_counted(
    cx: Context,
) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let [primary, replica] = cx.deployment().servers() else { anyhow::bail!("not two") };
    let builder = cx.builder_for(hide(&["connected_slaves:", "slave0:"], primary)?);
    let refused = builder.clone().connect().await;
    assert_matches!(refused, Err(Error::UnsafeServer(cause)) if cause.contains(".replicas(n)"));

    let locks = builder.replicas(1).connect().await?;
    drop(locks.mutex("confirmed").lock().await?);
    replica.pause()?;
    assert_matches!(locks.mutex("unconfirmed").try_lock().await, Err(Error::Unconfirmed(_)));
    Ok(())
}

async fn a_replica_that_is_counted_and_not_listed_still_has_to_confirm(cx: Context) -> Result<()> {
    let cx = cx.with_own_servers(&Options::default())?;
    let [primary, replica] = cx.deployment().servers() else { anyhow::bail!("not two") };
    let locks = cx.builder_for(hide(&["slave0:"], primary)?).connect().await?;
    replica.pause()?;
    let guard = locks.mutex("stock").lock().await?;
    sleep(SLACK).await;
    assert!(guard.valid_for() <= TRUST);
    replica.resume()?;
    wait_until_confirmed(&cx, &guard).await
}
