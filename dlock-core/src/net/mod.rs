//! Carries requests to the right server and brings back an answer for each, in bounded time.

mod cluster;
mod flight;
mod health;
mod info;
mod job;
mod landing;
mod link;
mod listener;
mod mailbox;
mod node;
mod overtaking;
mod quorum;
mod roster;
mod router;
mod sentinel;
mod session;
mod tally;

use std::sync::{Arc, Weak};

pub(crate) use self::health::parse_time;
pub(crate) use self::info::Info;
pub(crate) use self::job::{Call, Job};
pub(crate) use self::listener::Interest;
pub(crate) use self::node::Node;
pub(crate) use self::router::{Router, Servers};
use crate::backend::Backend;
use crate::clock::Instant;
use crate::driver::Driver;
use crate::machine::Lane;
use crate::protocol::ClientId;
use crate::protocol::keys::Keyspace;
use crate::{Runtime, Settings};

/// What every background task of one client needs. Tasks end when the driver lets go of them.
pub(crate) struct Context {
    pub(crate) settings: Settings,
    pub(crate) keyspace: Keyspace,
    pub(crate) client: ClientId,
    /// `"pid host "`.
    pub(crate) process: String,
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) foreground: Arc<dyn Runtime>,
    pub(crate) watchdog: Arc<dyn Runtime>,
    pub(crate) driver: Weak<Driver>,
}

impl Context {
    pub(crate) fn runtime(&self, lane: Lane) -> &Arc<dyn Runtime> {
        match lane {
            Lane::Foreground => &self.foreground,
            Lane::Watchdog => &self.watchdog,
        }
    }

    pub(crate) fn now(&self) -> Instant {
        Instant::now(&*self.foreground)
    }

    fn with_driver(&self, act: impl FnOnce(&Driver)) {
        if let Some(driver) = self.driver.upgrade() {
            act(&driver);
        }
    }
}
