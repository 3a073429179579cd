//! A backup over the network, which the server takes for a replica while it lasts.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use dlock_testkit::Server;

/// What `redis-cli --rdb` sends. The server refuses `SYNC` while it still owes a reply.
const PREAMBLE: &[u8] = b"REPLCONF capa eof rdb-only 1\r\n";
const SYNC: &[u8] = b"SYNC\r\n";

/// Reads a snapshot until the server hangs up or has been silent for `patience`. Returns whether
/// it sent one.
pub fn back_up(server: &Server, patience: Duration) -> io::Result<bool> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, server.port()))?;
    stream.set_read_timeout(Some(patience))?;
    stream.write_all(PREAMBLE)?;
    stream.read_exact(&mut [0; b"+OK\r\n".len()])?;
    stream.write_all(SYNC)?;
    let mut received = Vec::new();
    match stream.read_to_end(&mut received) {
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
        _ => Ok(received.trim_ascii_start().starts_with(b"$")),
    }
}
