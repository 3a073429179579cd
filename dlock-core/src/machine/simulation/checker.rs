//! What must be true after every step of the simulation.

use foldhash::{HashMap, HashSet};

use super::Task;
use super::network::Network;
use crate::clock::Instant;
use crate::machine::Claim;
use crate::protocol::Kind;

#[derive(Default)]
pub(super) struct Checker {
    pub(super) grants: usize,
    /// Tokens that tickets carry, and that may therefore be seen again.
    pub(super) resumed: Vec<(Kind, u64)>,
    last_mutex_token: u64,
    /// By process and claim.
    ended: HashSet<(usize, u64)>,
}

impl Checker {
    pub(super) fn decided(&mut self, claim: &Claim) {
        let Some(Ok(Some(hold))) = claim.verdict() else { return };
        self.grants += 1;
        if claim.lock.kind == Kind::Mutex {
            let is_resumed = self.resumed.contains(&(Kind::Mutex, hold.token));
            let least = self.last_mutex_token + u64::from(!is_resumed);
            assert!(hold.token >= least, "token {} after {}", hold.token, self.last_mutex_token);
            self.last_mutex_token = hold.token;
        }
    }

    pub(super) fn check(&mut self, now: Instant, tasks: &[Task], network: &Network) {
        let mut used = HashMap::<Kind, u64>::default();
        for Task { process, claim, terms, .. } in tasks {
            let Some(Ok(Some(hold))) = claim.verdict() else { continue };
            let (id, kind) = ((*process, claim.number), claim.lock.kind);
            if claim.valid_until(now).is_none() {
                self.ended.insert(id);
                continue;
            }
            assert!(!self.ended.contains(&id), "a lost hold came back: {claim:?}");
            assert!(
                network.is_holder(&claim.lock, hold.entry, now),
                "the server has let go of {claim:?}"
            );
            let used = used.entry(kind).or_default();
            *used += terms.weight;
            assert!(*used <= terms.limit, "too many valid holds of the {kind}");
        }
    }
}
