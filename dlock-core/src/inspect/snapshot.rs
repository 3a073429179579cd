//! Reading a lock from its server. `lua/status.lua` gives the layout.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::status::{Access, Participant, Status};
use crate::backend::Value;
use crate::driver::Call;
use crate::locks::Handle;
use crate::protocol::{Failure, WRITE_WEIGHT, script};
use crate::{Error, Kind, Result};

const FIRST_PAGE: &str = "0";

/// How much of a lock to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Extent {
    All,
    /// Up to the first page that has a holder.
    SomeHolders,
    /// That, and the result of a `once`.
    Record,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Waiting,
    Holding,
    /// By release 0.1, which stored a ticket and the record of a `once` alike.
    Detached,
    Ticket,
    Revoked,
    Record,
    Foreign,
    /// Not a participant, but a semaphore's stored limit.
    Limit,
}

#[derive(Clone, Debug)]
pub(crate) struct Snapshot {
    pub(crate) status: Status,
    pub(crate) server_ms: u64,
    pub(crate) result: Arc<[u8]>,
    next_page: String,
}

impl Handle {
    pub(crate) async fn snapshot(&self, extent: Extent) -> Result<Snapshot> {
        self.check_name()?;
        let mut all = self.read_page(FIRST_PAGE, extent).await?;
        let is_paged = all.next_page != FIRST_PAGE;
        while all.next_page != FIRST_PAGE && (extent == Extent::All || !all.status.is_locked()) {
            let Snapshot { status, next_page, result, .. } =
                self.read_page(&all.next_page, extent).await?;
            all.status.holders.extend(status.holders);
            all.status.waiters.extend(status.waiters);
            all.status.kind = all.status.kind.or(status.kind);
            all.status.limit = all.status.limit.or(status.limit);
            (all.next_page, all.result) = (next_page, result);
        }
        if is_paged {
            // A scan may give an entry twice, and knows nothing of the queue's order.
            let (Status { holders, waiters, .. }, mut seen) = (&mut all.status, BTreeSet::new());
            holders.retain(|it| seen.insert(it.id.clone()));
            waiters.retain(|it| seen.insert(it.id.clone()));
            waiters.sort_by_key(|it| Reverse(it.age));
        }
        all.status.holders.sort_by_key(|holder| holder.token);
        Ok(all)
    }

    /// Shares the read with the client's other tasks, so it may have begun a moment before the call.
    pub(crate) async fn shared_snapshot(&self, extent: Extent) -> Result<Snapshot> {
        let (handle, key) = (self.clone(), (self.lock.key.clone(), extent));
        self.client.snapshots().join(key, async move { handle.snapshot(extent).await }).await
    }

    pub(crate) async fn some_holders(&self) -> Result<Vec<Participant>> {
        Ok(self.shared_snapshot(Extent::SomeHolders).await?.status.holders)
    }

    async fn read_page(&self, page: &str, extent: Extent) -> Result<Snapshot> {
        let (driver, lock) = (self.client.driver(), &self.lock);
        let command = script::STATUS.call(1, lock.key.len()).arg(lock.key.as_bytes());
        let command = command.arg(lock.kind.as_str()).arg(page);
        let command = command.arg(if extent == Extent::Record { "result" } else { "" });
        let call =
            Call { script: Some(script::STATUS.clone()), slot: lock.slot, ..Call::read(command) };
        if !self.client.is_quorum() {
            return self.parse(&driver.run_call(&call, true).await?);
        }
        driver
            .retry(true, || async { self.ask_quorum(&call).await.map_err(Failure::not_run) })
            .await
    }

    /// What most of a majority say, preferring a holder to none. Each member draws a token of its own
    /// before it is told the holder's, so a token counts only if a majority may have it.
    async fn ask_quorum(&self, call: &Call) -> Result<Snapshot> {
        let driver = self.client.driver();
        let (members, majority) = (driver.addresses(), driver.majority());
        let mut replies: FuturesUnordered<_> =
            members.iter().map(|member| driver.call_server(member, call.clone())).collect();
        let (mut views, mut error) = (Vec::<Snapshot>::new(), Error::ShutDown);
        let holder =
            |view: &Snapshot| view.status.holders.first().map(|it| (it.id.clone(), it.token));
        let agreeing = |views: &[Snapshot], view: &Snapshot| {
            views.iter().filter(|it| holder(it) == holder(view)).count()
        };
        while let Some(reply) = replies.next().await {
            match reply.and_then(|reply| self.parse(&reply)) {
                Ok(view) if agreeing(&views, &view) + 1 >= majority => return Ok(view),
                Ok(view) => views.push(view),
                Err(cause) => error = cause,
            }
        }
        let likeliest = views.iter().max_by_key(|it| (it.status.is_locked(), agreeing(&views, it)));
        let mut view = likeliest.filter(|_| views.len() >= majority).ok_or(error)?.clone();
        let may_have_majority = agreeing(&views, &view) + members.len() - views.len() >= majority;
        for holder in &mut view.status.holders {
            let is_past_its_vote = holder.age > driver.settings.response_timeout;
            holder.token = holder.token.filter(|_| may_have_majority && is_past_its_vote);
        }
        Ok(view)
    }

    fn parse(&self, reply: &Value) -> Result<Snapshot> {
        let read = || {
            let ([form, count, next_page, now, result], rows) =
                reply.as_array()?.split_first_chunk()?;
            let kind = Kind::from_form(form.as_bytes()?);
            let count = u32::try_from(count.as_count()?).ok().filter(|_| kind == Some(Kind::Latch));
            let (mut holders, mut waiters, mut limit) = (Vec::new(), Vec::new(), None);
            for row in rows {
                match parse_row(row, kind, self.lock.kind)? {
                    Participant { role: Role::Limit, access: Access::Permits(it), .. } => {
                        limit = Some(it)
                    }
                    waiter @ Participant { role: Role::Waiting, .. } => waiters.push(waiter),
                    holder => holders.push(holder),
                }
            }
            let kind = match &holders[..] {
                [Participant { role: Role::Record, .. }] => Some(Kind::Once),
                _ => kind.filter(|_| count.is_some() || !rows.is_empty()),
            };
            Some(Snapshot {
                status: Status {
                    name: self.lock.name().into(),
                    kind,
                    holders,
                    waiters,
                    count,
                    limit,
                },
                server_ms: now.as_count()?,
                result: result.as_bytes()?.into(),
                next_page: next_page.as_str()?.into(),
            })
        };
        read().ok_or_else(|| Error::unexpected_reply("the status script"))
    }
}

fn parse_row(row: &Value, kind: Option<Kind>, asked: Kind) -> Option<Participant> {
    let [id, role, weight, age, left, token, who] = row.as_array()? else { return None };
    let (id, weight) = (id.as_bytes()?, weight.as_count()?);
    let role = match role.as_str()? {
        "w" => Role::Waiting,
        "h" => Role::Holding,
        "d" => Role::Detached,
        "t" => Role::Ticket,
        "r" => Role::Revoked,
        "o" => Role::Record,
        "j" => Role::Foreign,
        "l" => Role::Limit,
        _ => return None,
    };
    let millis = |value: &Value| Some(Duration::from_millis(value.as_int()?.max(0) as u64));
    let who = String::from_utf8_lossy(who.as_bytes()?);
    let mut who = who.splitn(3, ' ');
    let (pid, host, label) = match role {
        Role::Foreign => (
            0,
            if asked == Kind::Plain { "other" } else { "java" }.into(),
            String::from_utf8_lossy(id).into(),
        ),
        _ => (who.next()?.parse().ok()?, who.next()?.into(), who.next()?.into()),
    };
    Some(Participant {
        host,
        pid: Some(pid).filter(|pid| *pid > 0),
        label,
        access: match kind {
            Some(Kind::Semaphore) => Access::Permits(weight.try_into().ok()?),
            Some(Kind::RwLock) if weight < WRITE_WEIGHT => Access::Shared,
            // A fraction, which the reply has rounded down.
            Some(Kind::Mutex) if weight == 0 => Access::Shared,
            _ => Access::Exclusive,
        },
        age: millis(age)?,
        lease_left: millis(left)?,
        token: token.as_count().filter(|token| *token > 0),
        is_detached: matches!(role, Role::Detached | Role::Ticket | Role::Record),
        is_revoked: role == Role::Revoked,
        role,
        id: id.into(),
    })
}
