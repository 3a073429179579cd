//! The locks of the `dlock run`s that this process runs inside. Waiting for one would be waiting for
//! oneself.

use std::env;
use std::process::Command;

use dlock::{Access, Client, Error, Held, Participant, Result};
use nix::unistd::getsid;
use serde::{Deserialize, Serialize};

use crate::connection::Connection;
use crate::inspect::cycles;
use crate::request::{Request, Share};

const VARIABLE: &str = "DLOCK_HELD";

/// The outermost first.
pub struct Ancestors {
    holds: Vec<Inherited>,
    deployment: u64,
}

#[derive(Serialize, Deserialize)]
struct Inherited {
    name: String,
    token: u64,
    deployment: u64,
    pid: u32,
    session: i32,
}

fn session() -> i32 {
    getsid(None).map_or(0, Into::into)
}

impl Ancestors {
    pub fn read(connection: &Connection) -> Self {
        let text = env::var(VARIABLE).unwrap_or_default();
        let mut holds: Vec<Inherited> = serde_json::from_str(&text).unwrap_or_default();
        // A daemon that has left the session is not ended with its ancestor's command.
        holds.retain(|hold| hold.session == session());
        Self { holds, deployment: connection.fingerprint() }
    }

    /// The token under which an ancestor holds `name`. Fails if it has lost that, or holds less than
    /// is asked for.
    pub async fn token_of(
        &self,
        locks: &Client,
        request: &Request,
        name: &str,
    ) -> Result<Option<u64>> {
        let candidates: Vec<_> = self.holds.iter().filter(|it| it.name == name).collect();
        if candidates.is_empty() {
            return Ok(None);
        }
        let is_inherited = |holder: &Participant| {
            !holder.is_detached
                && !holder.is_revoked
                && candidates.iter().any(|it| Some(it.token) == holder.token)
        };
        let holders = request.lock.family.lock(locks, name).status().await?.holders;
        let Some(holder) = holders.into_iter().find(is_inherited) else {
            // Under another URL or prefix, or in another format, it is another lock.
            let mut is_lost = candidates.iter().any(|it| it.deployment == self.deployment);
            for lock in [locks.mutex(name), locks.plain_lock(name), locks.redisson_lock(name)] {
                is_lost = is_lost
                    && !lock.status().await.is_ok_and(|it| it.holders.iter().any(is_inherited));
            }
            return if is_lost { Err(Error::Lost(name.into())) } else { Ok(None) };
        };
        match (holder.access, request.share()) {
            (Access::Exclusive, Share::Whole | Share::Shared)
            | (Access::Shared, Share::Shared)
            | (Access::Permits(_), Share::Permit) => Ok(holder.token),
            _ => Err(Error::BadInput(
                format!("this runs inside a `dlock run` that holds {name:?} in another way").into(),
            )),
        }
    }

    pub fn include(&self, holder: &Participant) -> bool {
        self.holds.iter().any(|it| (Some(it.token), Some(it.pid)) == (holder.token, holder.pid))
    }

    /// Lets `dlock ls` see that what this process waits for holds up the outermost one.
    pub fn label(&self, label: String) -> String {
        let inside = self.holds.first().map(|it| cycles::label_inside(&label, it.pid));
        inside.filter(|it| dlock::limits::LABEL_BYTES.contains(&it.len())).unwrap_or(label)
    }

    pub fn pass_on(mut self, command: &mut Command, held: &Held) {
        let (deployment, pid, session) = (self.deployment, std::process::id(), session());
        let inherited = |(name, token): (&str, _)| Inherited {
            name: name.into(),
            token,
            deployment,
            pid,
            session,
        };
        self.holds.extend(held.tokens().map(inherited));
        command.env(VARIABLE, serde_json::to_string(&self.holds).unwrap_or_default());
    }
}
