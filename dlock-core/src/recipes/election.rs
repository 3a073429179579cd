//! Leader election: the leader is whoever holds a mutex.

use std::ops::Deref;
use std::time::Duration;

use futures::{Stream, stream};

use crate::{Client, Guard, Held, Mutex, Participant, Result};

const OBSERVE_EVERY: Duration = Duration::from_millis(250);

/// Chooses one leader among the processes that campaign, in the order in which they came.
///
/// ```
/// # use dlock_core as dlock;
/// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
/// let leadership = locks.election("scheduler").campaign("10.0.0.7:8080").await?;
/// while leadership.is_held() {
///     // one more step of the leader's work
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Election {
    client: Client,
    mutex: Mutex,
}

/// A term as leader, which ends when this is dropped. The methods of [`Held`] work on it:
/// [`lost`](Held::lost) tells of losing, and the [token](Held::token) numbers the term.
#[derive(Debug)]
#[must_use = "dropping this resigns"]
pub struct Leadership(Guard);

impl Election {
    pub(crate) fn new(client: &Client, name: impl AsRef<str>) -> Self {
        // Taking turns would hide a change of leader between two tasks from observers.
        let mutex = if client.is_quorum() { client.mutex(name) } else { client.fair_mutex(name) };
        Self { client: client.clone(), mutex }
    }

    /// Campaigns, and runs `work` for as long as this process leads. On a loss, `work` is dropped
    /// where it stands, and is started anew with the next term. When it returns, this resigns and
    /// gives its output.
    ///
    /// It goes on through outages, and fails only with an error that does not pass.
    ///
    /// ```
    /// # use dlock_core as dlock;
    /// # async fn schedule_jobs(token: u64) {}
    /// # async fn example(locks: dlock::Client) -> dlock::Result<()> {
    /// locks.election("scheduler").run("10.0.0.7:8080", |held| schedule_jobs(held.token())).await
    /// # }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping it drops `work`, and then resigns or withdraws.
    pub async fn run<F: Future>(
        &self,
        identity: impl AsRef<str>,
        mut work: impl FnMut(Held) -> F,
    ) -> Result<F::Output> {
        loop {
            let leadership = self.campaign(identity.as_ref()).await?;
            if let Ok(output) = leadership.while_held(&mut work).await {
                // The work is done, and a resignation that fails goes on in the background.
                let _ = leadership.resign().await;
                return Ok(output);
            }
        }
    }

    /// Waits to become the leader, through any outage. Observers see `identity` as the leader's
    /// label.
    ///
    /// # Cancel safety
    ///
    /// Dropping it withdraws from the election.
    pub fn campaign(
        &self,
        identity: &str,
    ) -> impl Future<Output = Result<Leadership>> + Send + use<> {
        let (Self { client, mutex }, identity) = (self.clone(), identity.to_owned());
        async move {
            loop {
                match mutex.lock().label(&identity).await {
                    Err(error) if error.is_transient() => {
                        client.driver().sleep(OBSERVE_EVERY).await
                    }
                    led => return led.map(Leadership),
                }
            }
        }
    }

    /// Who leads now, if anyone.
    pub async fn leader(&self) -> Result<Option<Participant>> {
        // One with no token is a candidate on a quorum, and may still lose.
        Ok(self.mutex.status().await?.holders.into_iter().find(|it| it.token.is_some()))
    }

    /// Who leads now, and then each change. It looks four times a second, so it may miss a shorter
    /// term. It goes on after an error that may pass, and ends after any other.
    pub fn observe(
        &self,
    ) -> impl Stream<Item = Result<Option<Participant>>> + Send + Unpin + use<> {
        let term = |leader: &Option<Participant>| leader.as_ref().and_then(|leader| leader.token);
        Box::pin(stream::unfold(Some((self.clone(), None)), move |state| async move {
            let (election, known_term) = state?;
            loop {
                match election.leader().await {
                    Ok(leader) if Some(term(&leader)) == known_term => {}
                    Ok(leader) => {
                        let state = (election, Some(term(&leader)));
                        return Some((Ok(leader), Some(state)));
                    }
                    Err(error) => {
                        let state = error.is_transient().then_some((election, None));
                        return Some((Err(error), state));
                    }
                }
                election.client.driver().sleep(OBSERVE_EVERY).await;
            }
        }))
    }
}

impl Leadership {
    /// Ends the term, and returns once the next candidate can lead. Fails with
    /// [`Error::Lost`](crate::Error::Lost) if the term had already ended.
    ///
    /// # Cancel safety
    ///
    /// It is finished in the background, whenever it is dropped.
    pub async fn resign(self) -> Result<()> {
        self.0.release().await
    }
}

crate::locks::no_clone::forbid_clone!(Leadership);

impl Deref for Leadership {
    type Target = Held;

    fn deref(&self) -> &Held {
        &self.0
    }
}
