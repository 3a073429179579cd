//! Where to dial a server that is known by an address that this client cannot reach.

use super::Address;
use crate::{Error, Result};

/// Pairs of an announced address and the one to dial in its place.
#[derive(Clone, Debug, Default)]
pub struct AddressMap(Vec<(Address, Address)>);

/// Stands for the port that was left out.
const ANY_PORT: u16 = 0;

impl AddressMap {
    /// Adds a pair, each `HOST:PORT` or `HOST`. A bare `announced` matches every port, and a bare
    /// `reachable` keeps the port.
    pub fn add(&mut self, announced: &str, reachable: &str) -> Result<()> {
        let pair = Address::typed(announced, ANY_PORT).zip(Address::typed(reachable, ANY_PORT));
        self.0.push(pair.ok_or_else(|| Error::bad_input("a mapped address is HOST or HOST:PORT"))?);
        Ok(())
    }

    pub(crate) fn resolve(&self, announced: &Address) -> Address {
        let Address::Tcp(host, port) = announced else { return announced.clone() };
        let find = |port| self.0.iter().find(|(from, _)| *from == Address::Tcp(host.clone(), port));
        match find(*port).or_else(|| find(ANY_PORT)) {
            Some((_, Address::Tcp(host, ANY_PORT))) => Address::Tcp(host.clone(), *port),
            Some((_, reachable)) => reachable.clone(),
            None => announced.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_with_a_port_goes_before_a_bare_host() {
        let mut map = AddressMap::default();
        map.add("10.0.0.1", "gateway").unwrap();
        map.add("10.0.0.1:7000", "[::1]:17000").unwrap();
        let dialed = ["10.0.0.1:7000", "10.0.0.1:7001", "10.0.0.2:7000"]
            .map(|it| map.resolve(&Address::parse(it).unwrap()).to_string());
        assert_eq!(dialed, ["[::1]:17000", "gateway:7001", "10.0.0.2:7000"]);
        assert!(map.add("redis://a", "b").is_err());
    }
}
