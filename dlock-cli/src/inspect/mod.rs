//! `dlock ls`, `dlock show` and `dlock top`

pub mod cycles;
pub mod describe;
mod json;
mod list;
mod show;
mod top;

use dlock::{Client, Error, Mutex};

pub use self::list::List;
pub use self::show::Show;
pub use self::top::Top;
use crate::connection::Connection;

/// Looking grants nothing, so a server that is unsafe for locks will do.
async fn connect_to_look(connection: &Connection) -> anyhow::Result<Client> {
    let locks = connection.builder()?.connect_lazy()?;
    match locks.clone().connected().await {
        Ok(_) | Err(Error::UnsafeServer(_)) => Ok(locks),
        Err(error) => Err(error.into()),
    }
}

/// The arguments that name one lock.
#[derive(clap::Args)]
pub struct Named {
    /// The lock's name
    pub name: String,
    #[command(flatten)]
    pub family: Family,
}

/// Whose format a lock is in.
#[derive(Clone, Copy, clap::Args)]
#[group(multiple = false)]
pub struct Family {
    /// Use the lock that Java's Redisson calls getLock(NAME)
    #[arg(long)]
    redisson: bool,
    /// Use the SET NX PX lock of redis-py, node-redlock, redsync and rslock
    #[arg(long)]
    plain: bool,
}

impl Named {
    pub fn on(&self, locks: &Client) -> Mutex {
        self.family.lock(locks, &self.name)
    }
}

impl Family {
    fn is_foreign(self) -> bool {
        self.redisson || self.plain
    }

    /// A mutex's status and forced unlock work whatever kind of lock its name is.
    pub fn lock(self, locks: &Client, name: &str) -> Mutex {
        match self {
            Self { redisson: true, .. } => locks.redisson_lock(name),
            Self { plain: true, .. } => locks.plain_lock(name),
            _ => locks.mutex(name),
        }
    }
}
