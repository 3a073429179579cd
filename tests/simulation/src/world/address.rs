//! A plain URL, whose address an operator or a hosted service moves on failover.

use std::collections::BTreeMap;
use std::time::Duration;

use dlock::extend::Address;

use super::{BYSTANDER, Host, World};

pub const ADDRESS: &str = "primary.example";

#[derive(Default)]
pub struct MovingAddress {
    pub primary: Host,
    /// Where it leads each client.
    pub resolved: [Host; BYSTANDER + 1],
    /// By client and member of a quorum, the other server to which its address leads now.
    pub heirs: BTreeMap<(Host, Host), Host>,
}

impl MovingAddress {
    pub fn to(primary: Host) -> Self {
        Self { primary, resolved: [primary; BYSTANDER + 1], heirs: BTreeMap::new() }
    }
}

impl World {
    pub(super) fn resolve(&self, client: Host, address: &Address) -> Host {
        match address {
            Address::Tcp(name, _) if name == ADDRESS => self.address.resolved[client],
            Address::Tcp(ip, _) => {
                let host = ip
                    .trim_start_matches("10.0.0.")
                    .trim_start_matches("node-")
                    .parse()
                    .expect("it is one of our hosts");
                self.address.heirs.get(&(client, host)).copied().unwrap_or(host)
            }
            Address::Unix(_) => unreachable!("no URL here names a socket"),
        }
    }

    /// Whether what a server has came straight from the primary, however long ago.
    pub fn is_direct_replica(&self, host: Host) -> bool {
        let (server, primary) = (&self.servers[&host], Some(self.address.primary));
        self.can_be_promoted(host)
            && server.upstream == primary
            && server.synced_from.is_none_or(|it| Some(it) == primary)
    }

    /// Promotes `heir`, and has the address lead each client there within `lag`. Open connections
    /// stay where they are, and the old primary is not told. The other replicas may be told later
    /// than the clients.
    pub fn move_address(&mut self, heir: Host, lag: Duration) {
        self.promote(heir);
        self.address.primary = heir;
        for client in 0..=BYSTANDER {
            let delay =
                if client == BYSTANDER { Duration::ZERO } else { lag.mul_f64(self.random.f64()) };
            self.after(delay, move |world| {
                world.address.resolved[client] = world.address.primary;
                world.recoveries.push(world.now);
            });
        }
        let delay = (3 * lag).mul_f64(self.random.f64());
        self.after(delay, |world| {
            let primary = world.address.primary;
            world.replicas().into_iter().for_each(|replica| world.follow(replica, primary));
        });
    }
}
