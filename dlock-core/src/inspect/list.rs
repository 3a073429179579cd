//! Finding the locks that are in use.

use std::collections::HashSet;

use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{StreamExt, TryStreamExt};

use super::Status;
use crate::backend::{Command, Value};
use crate::driver::Call;
use crate::protocol::Failure;
use crate::protocol::keys::Keyspace;
use crate::target::Address;
use crate::{Client, Error, Result};

/// How many keys one `SCAN` visits, and how many statuses are on their way at a time.
const PAGE: usize = 1000;

/// Looking at many names.
impl Client {
    /// The state of every name in use that matches a Redis glob `pattern`, sorted by name. Locks
    /// shared with another library have no prefix to be found by, and are left out.
    ///
    /// It scans in small steps and so never blocks the server, and is not a snapshot.
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
    /// for status in locks.list("stock:*").await? {
    ///     println!("{}: {} waiting", status.name, status.waiters.len());
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn list(&self, pattern: &str) -> Result<Vec<Status>> {
        self.list_if(pattern, |_| true).await
    }

    /// Like [`Self::list`], but only the statuses that `is_wanted` accepts are kept. It goes page by
    /// page, so the others take no memory, however many there are.
    pub async fn list_if(
        &self,
        pattern: &str,
        is_wanted: impl Fn(&Status) -> bool + Sync,
    ) -> Result<Vec<Status>> {
        let (primaries, start) =
            (self.driver().addresses(), [&self.keyspace().prefix, Keyspace::LOCKS].concat());
        let literal = start
            .chars()
            .flat_map(|it| "*?[]\\".contains(it).then_some('\\').into_iter().chain([it]));
        let glob: String = literal.chain(pattern.chars()).collect();
        let scans: Vec<_> = primaries.iter().map(|node| self.scan(node, &glob)).collect();
        let mut pages = stream::select_all(scans);
        let (mut wanted, mut failures, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        while let Some(page) = pages.next().await {
            let keys = page.map_err(|error| failures.push(error)).unwrap_or_default();
            let found = keys.iter().filter_map(|key| key.as_str()?.strip_prefix(&start));
            let names = found.filter(|name| crate::limits::NAME_BYTES.contains(&name.len()));
            // Each member of a quorum has the same names.
            let new = names.filter(|name| !self.is_quorum() || seen.insert(name.to_string()));
            let reads: FuturesUnordered<_> = new.map(|name| self.status(name)).collect();
            let statuses: Vec<_> = reads.try_collect().await?;
            wanted.extend(statuses.into_iter().filter(|it| it.kind.is_some() && is_wanted(it)));
        }
        if primaries.len() - failures.len() < self.driver().majority().max(1) {
            return Err(failures.pop().unwrap_or(Error::ShutDown));
        }
        wanted.sort_by(|a, b| a.name.cmp(&b.name));
        wanted.dedup_by(|a, b| a.name == b.name);
        Ok(wanted)
    }

    /// Pages of one server's keys. It ends with its first error.
    fn scan<'a>(&'a self, node: &'a Address, glob: &'a str) -> BoxStream<'a, Result<Vec<Value>>> {
        let next_page = move |cursor: Option<String>| async move {
            let Some(cursor) = cursor else { return Ok(None) };
            let command = Command::new("SCAN").arg(cursor).arg("MATCH").arg(glob);
            let call = Call::read(command.arg("COUNT").number(PAGE as u64).arg("TYPE").arg("hash"));
            let attempt = || async {
                self.driver().call_server(node, call.clone()).await.map_err(Failure::not_run)
            };
            // A quorum does not wait for a member that is down.
            let reply = match self.is_quorum() {
                true => attempt().await.map_err(|failure| failure.error)?,
                false => self.driver().retry(true, attempt).await?,
            };
            let page = reply
                .as_array()
                .and_then(|it| Some((it.first()?.as_str()?, it.get(1)?.as_array()?)));
            let (next, keys) = page.ok_or_else(|| Error::unexpected_reply("SCAN"))?;
            Ok(Some((keys.to_vec(), (next != "0").then(|| next.to_owned()))))
        };
        stream::try_unfold(Some("0".to_owned()), next_page).boxed()
    }
}
