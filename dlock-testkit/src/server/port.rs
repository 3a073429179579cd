//! Ports that stay ours while their server is down.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    ops::Range,
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use socket2::{Domain, Socket, Type};

/// Below the ports that kernels hand out by themselves, and apart from the bus ports above.
const CANDIDATES: Range<u16> = 12_000..22_000;
/// Redis 6.2 has no setting for the port of the Cluster bus.
const BUS_OFFSET: u16 = 10_000;

/// A loopback TCP port that no other user of this crate, in any process, will pick.
#[derive(Debug)]
pub(super) struct Port {
    pub number: u16,
    /// The UDP port of the same number is the claim: exclusive, and freed however we exit.
    _claim: UdpSocket,
}

impl Port {
    pub fn claim() -> io::Result<Self> {
        let attempt = || Self::claim_number(next_candidate());
        (0..200).find_map(|_| attempt().ok()).map_or_else(attempt, Ok)
    }

    fn claim_number(number: u16) -> io::Result<Self> {
        let port = Self { number, _claim: UdpSocket::bind((Ipv4Addr::LOCALHOST, number))? };
        check_free(port.number)?;
        check_free(port.bus())?;
        Ok(port)
    }

    pub fn bus(&self) -> u16 {
        self.number + BUS_OFFSET
    }
}

/// A test ends, and its client goes on trying a release for a moment. That would reach the next server
/// on the port, so a process takes a port again only after all others.
fn next_candidate() -> u16 {
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    static ORDER: LazyLock<Vec<u16>> = LazyLock::new(|| {
        let mut ports: Vec<_> = CANDIDATES.collect();
        fastrand::shuffle(&mut ports);
        ports
    });
    ORDER[TAKEN.fetch_add(1, Relaxed) % ORDER.len()]
}

/// Binds without listening: a listener caught in another thread's fork would block the server.
fn check_free(port: u16) -> io::Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_is_given_up_is_not_taken_again_soon() -> io::Result<()> {
        let numbers = (0..1000).map(|_| Ok(Port::claim()?.number));
        let distinct = numbers.collect::<io::Result<std::collections::BTreeSet<_>>>()?;
        assert_eq!(distinct.len(), 1000);
        Ok(())
    }
}
