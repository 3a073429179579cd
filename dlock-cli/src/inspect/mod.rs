//! `dlock ls`, `dlock show` and `dlock top`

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
    /// Use the lock that Java's Redisson calls getLock(NAME)
    #[arg(long)]
    redisson: bool,
}

impl Named {
    /// A mutex's status and forced unlock work whatever kind of lock its name is.
    pub fn on(&self, locks: &Client) -> Mutex {
        if self.redisson { locks.redisson_lock(&self.name) } else { locks.mutex(&self.name) }
    }
}
