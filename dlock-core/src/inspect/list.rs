//! Finding the locks that are in use.

use futures::TryStreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;

use super::Status;
use crate::backend::Command;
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
        let primaries = self.driver().addresses();
        let scans =
            join_all(primaries.iter().map(|node| self.scan(node, pattern, &is_wanted))).await;
        let (scans, mut failed): (Vec<_>, Vec<_>) = scans.into_iter().partition(Result::is_ok);
        if scans.len() < self.driver().majority().max(1) {
            return Err(failed.pop().and_then(Result::err).unwrap_or(Error::ShutDown));
        }
        let mut statuses: Vec<_> = scans.into_iter().flatten().flatten().collect();
        statuses.sort_by(|a, b| a.name.cmp(&b.name));
        statuses.dedup_by(|a, b| a.name == b.name);
        Ok(statuses)
    }

    async fn scan(
        &self,
        node: &Address,
        pattern: &str,
        is_wanted: &(impl Fn(&Status) -> bool + Sync),
    ) -> Result<Vec<Status>> {
        let start = [&self.keyspace().prefix, Keyspace::LOCKS].concat();
        let literal = start
            .chars()
            .flat_map(|it| "*?[]\\".contains(it).then_some('\\').into_iter().chain([it]));
        let glob: String = literal.chain(pattern.chars()).collect();
        let (mut wanted, mut cursor) = (Vec::new(), "0".to_owned());
        loop {
            let command = Command::new("SCAN").arg(&cursor).arg("MATCH").arg(&glob);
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
            let found = keys.iter().filter_map(|key| key.as_str()?.strip_prefix(&start));
            let names = found.filter(|name| crate::limits::NAME_BYTES.contains(&name.len()));
            let reads: FuturesUnordered<_> = names.map(|name| self.status(name)).collect();
            let statuses: Vec<_> = reads.try_collect().await?;
            wanted.extend(statuses.into_iter().filter(|it| it.kind.is_some() && is_wanted(it)));
            if next == "0" {
                return Ok(wanted);
            }
            cursor = next.into();
        }
    }
}
