//! Tickets: a hold as a string. See `docs/protocol.md` for the format.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{join_all, try_join_all};

use super::guard::await_receipts;
use super::handle::{Handle, Options};
use super::held::Part;
use crate::error::{Cause, Reason};
use crate::limits::{self, check};
use crate::machine::Mode;
use crate::protocol::keys::Keyspace;
use crate::protocol::{Action, EntryId, HoldSpec, MUTEX_SHARES, Op, Outcome, WRITE_WEIGHT};
use crate::{Client, Error, Guard, Held, Kind, Participant, Result, telemetry};

const VERSION_TAG: &str = "dlock1.";
const CHECKSUM_BYTES: usize = 8;
/// A ticket names a kind by its place here. With each is the limit under which a resumed hold is
/// claimed back from a server that has lost it. A permit gets its limit from the server as it is resumed.
const KINDS: [(Kind, Option<u64>); 6] = [
    (Kind::Mutex, None),
    (Kind::RwLock, Some(WRITE_WEIGHT)),
    (Kind::Semaphore, None),
    (Kind::Redisson, None),
    (Kind::Plain, None),
    (Kind::Mutex, Some(MUTEX_SHARES)),
];

/// What a ticket says of one name.
#[derive(Debug, PartialEq)]
struct Stub {
    kind: Kind,
    limit: Option<u64>,
    entry: EntryId,
    token: u64,
    weight: u64,
    name: String,
    key_start: String,
}

impl Guard {
    /// Turns the guard into a ticket, from which any process can [resume](Client::resume) the hold.
    /// The hold is no longer renewed: it lasts one more lease, or what is left of a fixed one.
    ///
    /// Whoever has the ticket can take the hold, so treat it like a session cookie. A guard that
    /// is re-entered, or on a quorum, cannot be detached; the error says why, and
    /// [has the guard](Error::take_guard).
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
    /// let ticket: String = locks.semaphore("seats", 50).acquire().await?.detach().await?;
    /// // Later, in another request or another process:
    /// locks.resume(&ticket).await?.release().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// If it is dropped after its first poll, or fails, the hold is released.
    pub async fn detach(self) -> Result<String> {
        self.make_ticket(None).await
    }

    /// Like [`Self::detach`], but the hold lasts for `duration` from now.
    pub async fn detach_for(self, duration: Duration) -> Result<String> {
        self.make_ticket(Some(duration)).await
    }

    fn check_detach(&self, duration: Option<Duration>) -> Result<()> {
        self.held.check()?;
        duration
            .map_or(Ok(()), |it| check("the duration of a detached hold", it, limits::LEASE))?;
        let client = &self.held.parts[0].client;
        client.refuse_on_quorum("a ticket")?;
        if self.hold_count() > 1 || self.held.parts.iter().any(|part| !part.client.is(client)) {
            return Err(Error::bad_input(
                "a hold that is re-entered or spans clients cannot be detached",
            ));
        }
        Ok(())
    }

    async fn make_ticket(self, duration: Option<Duration>) -> Result<String> {
        if let Err(error) = self.check_detach(duration) {
            return Err(error.keeping(self));
        }
        let (client, mut guard) = (self.held.parts[0].client.clone(), self);
        let specs = guard.held.parts.iter().map(Part::spec).collect::<Result<Vec<_>>>()?;
        let stub_of = |(Part { claim, hold, weight, .. }, spec): (&Part, &HoldSpec)| Stub {
            kind: claim.lock.kind,
            limit: Some(spec.limit).filter(|it| KINDS.contains(&(claim.lock.kind, Some(*it)))),
            entry: if hold.is_shared {
                client.driver().update(|it, _| it.fresh_id())
            } else {
                hold.entry
            },
            token: hold.token,
            weight: *weight,
            name: claim.lock.name().into(),
            key_start: claim.lock.key[..claim.lock.name_at].into(),
        };
        let stubs: Vec<_> = guard.held.parts.iter().zip(&specs).map(stub_of).collect();
        let parts = guard.held.parts.iter().cloned().zip(stubs.iter().map(|stub| stub.entry));
        let mut undelivered = Undelivered { parts: parts.collect(), duration };
        for ((part, entry), spec) in undelivered.parts.iter().zip(specs) {
            if part.hold.is_shared {
                part.detach_beside(*entry, spec, duration).await?;
            }
        }
        let (shared, own) = guard.held.parts.drain(..).partition(|part| part.hold.is_shared);
        guard.held.parts = own;
        drop(Guard { held: Held { parts: shared }, owner: guard.owner.clone() });
        guard.leave_standing(duration.map(Action::Detach)).await?;
        undelivered.parts.clear();
        Ok(encode(&stubs))
    }

    pub(crate) fn entry(&self) -> EntryId {
        self.held.parts[0].hold.entry
    }

    /// Detaches the hold. That is finished in the background if this is dropped or fails.
    pub(crate) async fn leave_standing(mut self, action: Option<Action>) -> Result<()> {
        let mut receipts = Vec::new();
        for part in std::mem::take(&mut self.held.parts) {
            part.client.driver().refuse_if_inherited()?;
            let (sender, receipt) = oneshot::channel();
            self.owner.as_ref().map(|owner| owner.leave(&part));
            part.client.driver().update(|machine, now| {
                machine.handle_detach(now, &part.claim, action.clone(), sender)
            });
            telemetry::released(&part.claim.lock, part.client.now() - part.hold.since);
            receipts.push(receipt);
        }
        await_receipts(receipts).await
    }
}

impl Part {
    fn spec(&self) -> Result<HoldSpec> {
        let spec = self.client.driver().read(|machine, _| machine.spec_of(&self.claim));
        spec.ok_or_else(|| self.claim.lost())
    }

    /// A reader's entry may be other tasks' too, so its ticket gets a new one, ahead of all who wait.
    async fn detach_beside(
        &self,
        entry: EntryId,
        spec: HoldSpec,
        duration: Option<Duration>,
    ) -> Result<()> {
        let Self { client, claim, hold, .. } = self;
        let duration = duration.unwrap_or(spec.lease.min(claim.ends_at() - client.now()));
        let held_for = client.now() - hold.since;
        for action in
            [Action::Reclaim { spec, token: hold.token, held_for }, Action::Detach(duration)]
        {
            let answer =
                client.driver().run_op(&Op { lock: claim.lock.clone(), entry, action }).await?;
            let carries_over =
                |trust| client.driver().read(|machine, _| machine.carries_over_to(claim, &trust));
            if !matches!(answer.outcome, Outcome::Granted(_) | Outcome::Done)
                || !answer.trust.is_none_or(carries_over)
                || self.valid_for().is_zero()
            {
                return Err(claim.lock.lost());
            }
        }
        // A forced unlock that came before the new entry has revoked only the old one.
        Held { parts: [self.clone()].into() }.renew().await
    }
}

/// Releases the entries of a ticket that has not reached the caller.
struct Undelivered {
    parts: Vec<(Part, EntryId)>,
    duration: Option<Duration>,
}

impl Drop for Undelivered {
    fn drop(&mut self) {
        for (Part { client, claim, hold, .. }, entry) in &self.parts {
            client.driver().update(|machine, now| {
                machine.handle_lost_ticket(
                    now,
                    claim.lock.clone(),
                    entry.number,
                    self.duration,
                    hold.is_shared,
                )
            });
        }
    }
}

/// Tickets.
impl Client {
    /// Turns a ticket from [`Guard::detach`] back into a guard with the same token. From then on
    /// the hold is renewed with this client's lease.
    ///
    /// Fails with [`Error::Lost`] if the ticket has been resumed before or its hold has run out,
    /// and with [`Error::BadInput`] if it is damaged.
    ///
    /// # Cancel safety
    ///
    /// Dropping it either leaves the ticket good or releases the hold.
    pub async fn resume(&self, ticket: impl AsRef<str>) -> Result<Guard> {
        self.refuse_on_quorum("a ticket")?;
        let request = |stub: Stub| {
            let (handle, Stub { entry, token, weight, limit, .. }) = (self.handle_of(&stub)?, stub);
            let mode = Mode::Resume { from: Box::new(entry), token };
            let claiming =
                handle.request(&Options::weighing(weight, limit.unwrap_or(weight)), mode, None);
            Ok(async move { claiming.await?.ok_or_else(|| handle.lock.lost()) })
        };
        let mut requests = decode(ticket.as_ref())?
            .into_iter()
            .map(request)
            .collect::<Result<Vec<_>>>()?
            .into_iter();
        let first = requests.next().ok_or_else(damaged)?;
        if requests.len() == 0 {
            return first.await;
        }
        // Of two who race, the one who gets the first name gets all. The rest are taken whatever
        // becomes of the caller or of each other, or they would stay detached with no ticket.
        let all = async move {
            let first = first.await?;
            let rest = join_all(requests).await.into_iter().collect::<Result<Vec<_>>>()?;
            Guard::join([first].into_iter().chain(rest))
                .inspect(Guard::link_parts)
                .ok_or_else(damaged)
        };
        self.finish_anyway(all.boxed()).await
    }

    /// Finds a ticket's hold, however often it has been resumed and detached since. Gives its present
    /// holder and, if it is detached, the ticket that resumes it now. So the steps of a pipeline can
    /// all be given the first ticket.
    ///
    /// Fails with [`Error::Lost`] if the hold has ended. Readers that one client let in together share
    /// a token, so a reader's ticket leads to one of them for as long as any is left.
    pub async fn follow_ticket(
        &self,
        ticket: impl AsRef<str>,
    ) -> Result<(Participant, Option<String>)> {
        self.refuse_on_quorum("a ticket")?;
        let follow = async |stub: Stub| {
            let handle = self.handle_of(&stub)?;
            // Until it is resumed, the server has the token of the first task in its turn.
            let is_it =
                |it: &Participant| it.token == Some(stub.token) || it.id == stub.entry.to_bytes();
            let holder = handle.status().await?.holders.into_iter().find(is_it);
            let found = holder
                .and_then(|it| Some((Stub { entry: EntryId::from_bytes(&it.id)?, ..stub }, it)));
            found.ok_or_else(|| handle.lock.lost())
        };
        let found = try_join_all(decode(ticket.as_ref())?.into_iter().map(follow)).await?;
        let (stubs, holders): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        let holder = holders
            .into_iter()
            .min_by_key(|it| (it.is_detached, it.lease_left))
            .ok_or_else(damaged)?;
        let ticket = holder.is_detached.then(|| encode(&stubs));
        Ok((holder, ticket))
    }

    fn handle_of(&self, stub: &Stub) -> Result<Handle> {
        let locks = [&self.keyspace().prefix, Keyspace::LOCKS].concat();
        let handle = match stub.key_start.strip_prefix(&locks).and_then(|it| it.strip_suffix(':')) {
            Some(pool) => Handle::within(self, pool, &stub.name),
            None => Handle::new(self, &stub.name, stub.kind),
        };
        if handle.lock.key[..handle.lock.name_at] != stub.key_start {
            return Err(bad_ticket(
                Reason::Ticket,
                "the ticket was made by a client with another prefix",
            ));
        }
        Ok(handle)
    }
}

fn checksum(bytes: &[u8]) -> impl AsRef<[u8]> + use<> {
    sha1_smol::Sha1::from(bytes).digest().bytes()[..CHECKSUM_BYTES].to_vec()
}

fn encode(stubs: &[Stub]) -> String {
    let mut bytes = Vec::new();
    for stub in stubs {
        bytes.extend(KINDS.iter().position(|it| *it == (stub.kind, stub.limit)).map(|at| at as u8));
        bytes.extend(stub.entry.to_bytes());
        bytes.extend([stub.token, stub.weight].into_iter().flat_map(u64::to_le_bytes));
        for text in [&stub.name, &stub.key_start] {
            bytes.extend((text.len() as u16).to_le_bytes());
            bytes.extend(text.bytes());
        }
    }
    bytes.extend_from_slice(checksum(&bytes).as_ref());
    format!("{VERSION_TAG}{}", BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

fn damaged() -> Error {
    bad_ticket(
        Reason::Ticket,
        "the ticket is damaged: it was cut short or changed, or is not a ticket",
    )
}

fn bad_ticket(reason: Reason, text: &str) -> Error {
    Error::bad_input(Cause::new(reason, text))
}

fn decode(ticket: &str) -> Result<Vec<Stub>> {
    let ticket = ticket.trim().trim_matches(['"', '\'']);
    let version =
        ticket.strip_prefix("dlock").and_then(|rest| rest.split_once('.')?.0.parse::<u32>().ok());
    if version.is_some_and(|version| version > 1) {
        return Err(bad_ticket(
            Reason::NewerFormat,
            "the ticket is from a newer version of dlock; upgrade this client",
        ));
    }
    let read = || {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(ticket.strip_prefix(VERSION_TAG)?).ok()?;
        let (mut rest, sum) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
        (checksum(rest).as_ref() == sum).then_some(())?;
        std::iter::from_fn(|| (!rest.is_empty()).then(|| read_stub(&mut rest)))
            .collect::<Option<_>>()
    };
    read().ok_or_else(damaged)
}

fn read_stub(rest: &mut &[u8]) -> Option<Stub> {
    let number = |rest: &mut &[u8]| Some(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?));
    let text = |rest: &mut &[u8]| {
        let length = u16::from_le_bytes(rest.split_off(..2)?.try_into().ok()?);
        String::from_utf8(rest.split_off(..length.into())?.to_vec()).ok()
    };
    let (kind, limit) = *KINDS.get(usize::from(*rest.split_off_first()?))?;
    Some(Stub {
        kind,
        limit,
        entry: EntryId::from_bytes(rest.split_off(..24)?)?,
        token: number(rest)?,
        weight: number(rest)?,
        name: text(rest)?,
        key_start: text(rest)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1. Every later release must go on reading it.
    const RELEASED: &str = "dlock1.AjAxMjM0NTY3ODlhYmNkZWYHAAAAAAAAAEACNtL2YwYAAwAAAAAAAAAIAHNlYXRzIMOpCwBkbG9jazpsb2NrOqis5_7G2zfx";

    fn stubs() -> Vec<Stub> {
        vec![Stub {
            kind: Kind::Semaphore,
            limit: None,
            entry: EntryId { client: *b"0123456789abcdef", number: 7 },
            token: 1_798_761_600_123_456,
            weight: 3,
            name: "seats é".into(),
            key_start: "dlock:lock:".into(),
        }]
    }

    #[test]
    fn the_released_format_is_written_and_read() {
        assert_eq!(encode(&stubs()), RELEASED);
        assert_eq!(decode(&format!(" \"{RELEASED}\"\r\n")), Ok(stubs()));
    }

    #[test]
    fn every_cut_and_every_changed_character_is_an_error() {
        for at in 0..RELEASED.len() {
            let other = if &RELEASED[at..=at] == "A" { "B" } else { "A" };
            assert_eq!(decode(&RELEASED[..at]), Err(damaged()));
            assert_eq!(
                decode(&[&RELEASED[..at], other, &RELEASED[at + 1..]].concat()),
                Err(damaged())
            );
        }
    }
}
